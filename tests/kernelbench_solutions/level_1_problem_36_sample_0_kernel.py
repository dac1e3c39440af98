import torch
from torch.utils.cpp_extension import load_inline

SOURCE = """
#include <torch/extension.h>

template <typename scalar_t>
__global__ void normalise_kernel(const scalar_t* x, scalar_t* y, int features, int area, float eps) {
  int cell = blockIdx.x * blockDim.x + threadIdx.x;
  if (cell >= area) return;
  long start = (long)blockIdx.y * features * area + cell;
  float sum = 0.0f;
  for (int f = 0; f < features; ++f) sum += x[start + f * area] * x[start + f * area];
  float scale = rsqrtf(sum / features + eps);
  for (int f = 0; f < features; ++f) y[start + f * area] = x[start + f * area] * scale;
}

torch::Tensor normalise(torch::Tensor x, double eps) {
  auto y = torch::empty_like(x);
  int area = x.size(2) * x.size(3);
  dim3 grid((area + 127) / 128, x.size(0));
  AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), "normalise", [&] {
    normalise_kernel<scalar_t><<<grid, 128>>>(
        x.data_ptr<scalar_t>(), y.data_ptr<scalar_t>(), x.size(1), area, eps);
  });
  return y;
}
"""
extension = load_inline(
    "norm", "torch::Tensor normalise(torch::Tensor, double);", SOURCE, functions=["normalise"]
)


class ModelNew(torch.nn.Module):
    def __init__(self, num_features, eps=1e-5):
        super().__init__()
        self.eps = eps

    def forward(self, x):
        return extension.normalise(x, self.eps)
