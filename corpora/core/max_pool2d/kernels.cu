#include <cuda_fp16.h>

constexpr int SIZE = 3;
constexpr int STEP = 2;
constexpr int PAD = 1;

// A thread for each output. Windows overlap, so the block first copies the pixels under its tile.
template <int TILE_H, int TILE_W>
__global__ void max_pool2d(const __half* x, __half* y, int H, int W, int out_h, int out_w) {
  constexpr int PATCH_H = (TILE_H - 1) * STEP + SIZE;
  constexpr int PATCH_W = (TILE_W - 1) * STEP + SIZE;
  __shared__ float patch[PATCH_H][PATCH_W];
  const long long plane = blockIdx.z;
  const int top = blockIdx.y * TILE_H;
  const int left = blockIdx.x * TILE_W;
  x += plane * H * W;
  y += plane * out_h * out_w;

  for (int i = threadIdx.y * TILE_W + threadIdx.x; i < PATCH_H * PATCH_W; i += TILE_H * TILE_W) {
    const int h = top * STEP - PAD + i / PATCH_W;
    const int w = left * STEP - PAD + i % PATCH_W;
    const bool inside = h >= 0 && h < H && w >= 0 && w < W;
    patch[i / PATCH_W][i % PATCH_W] = inside ? __half2float(x[h * W + w]) : -INFINITY;
  }
  __syncthreads();

  float best = -INFINITY;
  for (int dy = 0; dy < SIZE; ++dy) {
    for (int dx = 0; dx < SIZE; ++dx) {
      best = fmaxf(best, patch[threadIdx.y * STEP + dy][threadIdx.x * STEP + dx]);
    }
  }
  const int row = top + threadIdx.y;
  const int column = left + threadIdx.x;
  if (row < out_h && column < out_w) y[row * out_w + column] = __float2half(best);
}
