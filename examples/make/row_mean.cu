#include "reduce.cuh"
#include "row_mean.h"

// One warp takes each row.
template <int WARPS>
__global__ void row_mean_kernel(const float* x, float* means, int rows, int width) {
  const int row = blockIdx.x * WARPS + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (row >= rows) return;
  float total = 0.0f;
  for (int column = lane; column < width; column += 32) total += x[row * width + column];
  total = warp_sum(total);
  if (lane == 0) means[row] = total / width;
}

template <int WARPS>
void launch(const float* x, float* means, int rows, int width) {
  row_mean_kernel<WARPS><<<(rows + WARPS - 1) / WARPS, 32 * WARPS>>>(x, means, rows, width);
}

void row_mean(const float* x, float* means, int rows, int width) {
  if (rows < 1024) launch<4>(x, means, rows, width);
  else launch<8>(x, means, rows, width);
}
