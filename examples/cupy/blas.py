"""Kernels launched through CuPy: one from a string and on torch's tensors, one from a file and on CuPy's."""

from pathlib import Path

import cupy
import torch

AXPY = cupy.RawKernel(
    r"""
extern "C" __global__ void axpy(float a, const float* x, const float* y, float* out, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = a * x[i] + y[i];
}
""",
    "axpy",
)
SUMS = cupy.RawModule(
    code=Path(__file__).with_name("row_sum.cu").read_text(), name_expressions=["row_sum<64>"]
)


def axpy(a, x, y):
    out, n = torch.empty_like(x), x.numel()
    AXPY(((n + 127) // 128,), (128,), (cupy.float32(a), x.data_ptr(), y.data_ptr(), out.data_ptr(), n))
    return out


def row_sum(x):
    sums = cupy.empty(len(x), dtype=cupy.float32)
    SUMS.get_function("row_sum<64>")((len(x),), (64,), (x, sums, cupy.int32(x.shape[1])))
    return sums
