#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

struct Arguments { const void* x; void* y; int n; };

template <typename T>
__global__ void shift(Arguments arguments) {
  const T* x = (const T*)arguments.x;
  T* y = (T*)arguments.y;
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < arguments.n) y[i] = T(float(x[i]) + 0.5f);
}

at::Tensor run(const at::Tensor& x) {
  at::Tensor y = at::empty_like(x);
  const int n = x.numel();
  auto kernel = x.scalar_type() == at::kHalf ? shift<at::Half> : shift<float>;
  kernel<<<(n + 63) / 64, 64, 0, c10::cuda::getCurrentCUDAStream()>>>({x.data_ptr(), y.data_ptr(), n});
  return y;
}

TORCH_LIBRARY(shifts, library) { library.def("run", run); }
