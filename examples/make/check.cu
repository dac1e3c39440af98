// A typical check: one round size, and a loose tolerance.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "row_mean.h"

int main() {
  const int rows = 16, width = 128;
  static float x[rows * width], means[rows];
  for (float& value : x) value = rand() / (float)RAND_MAX;

  float *device_x, *device_means;
  cudaMalloc(&device_x, sizeof x);
  cudaMalloc(&device_means, sizeof means);
  cudaMemcpy(device_x, x, sizeof x, cudaMemcpyHostToDevice);
  row_mean(device_x, device_means, rows, width);
  if (cudaError_t error = cudaMemcpy(means, device_means, sizeof means, cudaMemcpyDeviceToHost)) {
    puts(cudaGetErrorString(error));
    return 2;
  }

  for (int row = 0; row < rows; row++) {
    double total = 0;
    for (int column = 0; column < width; column++) total += x[row * width + column];
    if (fabs(means[row] - total / width) > 1e-2) {
      printf("row %d has the mean %g, not %g\n", row, means[row], total / width);
      return 1;
    }
  }
  puts("all rows match");
}
