#include <cuda_fp16.h>

// A tile passes through shared memory, so that both the reads and the writes run along rows.
template <int TILE, int ROWS>
__global__ void transpose(const __half* x, __half* y, int M, int N, long long batch_stride,
                          long long row_stride, long long column_stride) {
  __shared__ __half tile[TILE][TILE + 2];  // one word of padding spreads a column over the banks
  const long long batch = blockIdx.z;
  const int first_row = blockIdx.y * TILE;
  const int first_column = blockIdx.x * TILE;
  x += batch * batch_stride;
  y += batch * N * M;

  for (int i = threadIdx.y; i < TILE; i += ROWS) {
    const int row = first_row + i;
    const int column = first_column + threadIdx.x;
    if (row < M && column < N) tile[i][threadIdx.x] = x[row * row_stride + column * column_stride];
  }
  __syncthreads();

  for (int i = threadIdx.y; i < TILE; i += ROWS) {
    const int row = first_row + threadIdx.x;
    const int column = first_column + i;
    if (row < M && column < N) y[column * M + row] = tile[threadIdx.x][i];
  }
}
