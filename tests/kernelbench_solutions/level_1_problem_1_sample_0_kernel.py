import torch
from torch.utils.cpp_extension import load_inline

SOURCE = """
#include <torch/extension.h>

constexpr int TILE = 16;

__global__ void product_kernel(const float* a, const float* b, float* c, int n) {
  __shared__ float left[TILE][TILE], right[TILE][TILE];
  int row = blockIdx.y * TILE + threadIdx.y, column = blockIdx.x * TILE + threadIdx.x;
  float sum = 0.0f;
  for (int start = 0; start < n; start += TILE) {
    int across = start + threadIdx.x, down = start + threadIdx.y;
    left[threadIdx.y][threadIdx.x] = row < n && across < n ? a[row * n + across] : 0.0f;
    right[threadIdx.y][threadIdx.x] = down < n && column < n ? b[down * n + column] : 0.0f;
    __syncthreads();
    for (int k = 0; k < TILE; ++k) sum += left[threadIdx.y][k] * right[k][threadIdx.x];
    __syncthreads();
  }
  if (row < n && column < n) c[row * n + column] = sum;
}

torch::Tensor product(torch::Tensor a, torch::Tensor b) {
  auto c = torch::empty_like(a);
  int n = a.size(0), tiles = (n + TILE - 1) / TILE;
  product_kernel<<<dim3(tiles, tiles), dim3(TILE, TILE)>>>(
      a.data_ptr<float>(), b.data_ptr<float>(), c.data_ptr<float>(), n);
  return c;
}
"""
extension = load_inline(
    "product", "torch::Tensor product(torch::Tensor, torch::Tensor);", SOURCE, functions=["product"]
)


class ModelNew(torch.nn.Module):
    def forward(self, a, b):
        return extension.product(a, b)
