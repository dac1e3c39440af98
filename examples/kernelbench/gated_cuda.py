import torch
from torch.utils.cpp_extension import load_inline

SOURCE = """
#include <torch/extension.h>

template <typename T>
__global__ void gate_kernel(const T* x, const T* bias, T* y, int n, int features) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = fmaxf(x[i], 0.0f) / (1.0f + expf(-(x[i] + bias[i % features])));
}

torch::Tensor gate(torch::Tensor x, torch::Tensor bias) {
  TORCH_CHECK(x.is_cuda(), "x must be on the GPU");
  auto y = torch::empty_like(x);
  int n = x.numel();
  gate_kernel<<<(n + 255) / 256, 256>>>(
      x.data_ptr<float>(), bias.data_ptr<float>(), y.data_ptr<float>(), n, x.size(1));
  return y;
}
"""
extension = load_inline(
    name="gate",
    cpp_sources="torch::Tensor gate(torch::Tensor x, torch::Tensor bias);",
    cuda_sources=SOURCE,
    functions=["gate"],
)


class ModelNew(torch.nn.Module):
    def __init__(self, features):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.randn(features))

    def forward(self, x):
        return extension.gate(x, self.bias)
