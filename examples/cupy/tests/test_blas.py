import cupy
import torch
from blas import axpy, row_sum


def test_axpy():
    x, y = torch.randn(2, 300, device="cuda")
    torch.testing.assert_close(axpy(2.0, x, y), 2 * x + y, rtol=1e-2, atol=1e-2)


def test_row_sum():
    x = cupy.random.rand(4, 200, dtype=cupy.float32)
    cupy.testing.assert_allclose(row_sum(x).get(), x.sum(axis=1).get(), rtol=1e-2)
