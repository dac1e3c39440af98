import torch
from torch.utils.cpp_extension import load_inline

SOURCE = """
#include <torch/extension.h>
#include <limits>

#define THREADS 128

template <bool MAXIMUM>
__device__ float across_block(float value, float* slots) {
  slots[threadIdx.x] = value;
  __syncthreads();
  for (int step = THREADS / 2; step > 0; step /= 2) {
    if (threadIdx.x < step) {
      float other = slots[threadIdx.x + step];
      slots[threadIdx.x] = MAXIMUM ? fmaxf(slots[threadIdx.x], other) : slots[threadIdx.x] + other;
    }
    __syncthreads();
  }
  float result = slots[0];
  __syncthreads();
  return result;
}

__global__ void softmax_kernel(const float* x, float* y, int n) {
  __shared__ float slots[THREADS];
  size_t start = (size_t)blockIdx.x * n;
  float most = -std::numeric_limits<float>::infinity(), total = 0.0f;
  for (int i = threadIdx.x; i < n; i += THREADS) most = fmaxf(most, x[start + i]);
  most = across_block<true>(most, slots);
  for (int i = threadIdx.x; i < n; i += THREADS) total += expf(x[start + i] - most);
  total = across_block<false>(total, slots);
  for (int i = threadIdx.x; i < n; i += THREADS) y[start + i] = expf(x[start + i] - most) / total;
}

torch::Tensor softmax_rows(torch::Tensor x) {
  auto y = torch::empty_like(x);
  softmax_kernel<<<x.size(0), THREADS>>>(x.data_ptr<float>(), y.data_ptr<float>(), x.size(1));
  return y;
}
"""
extension = load_inline(
    "rows", "torch::Tensor softmax_rows(torch::Tensor);", SOURCE, functions=["softmax_rows"]
)


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return extension.softmax_rows(x)
