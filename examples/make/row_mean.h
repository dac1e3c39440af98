#pragma once

// Writes the mean of each row of x. Both pointers are the device's.
void row_mean(const float* x, float* means, int rows, int width);
