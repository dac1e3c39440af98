import pytest
import torch
from norms import rms_norm, scale

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def expected(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


@pytest.mark.parametrize("columns", [64, 100])
def test_forward(columns):
    x, weight = torch.randn(columns // 16, columns, device="cuda"), torch.rand(columns).cuda()
    torch.testing.assert_close(rms_norm(x, weight), expected(x, weight), rtol=1e-2, atol=1e-2)


def test_backward():
    x = torch.randn(4, 64, device="cuda", requires_grad=True)
    rms_norm(x, torch.rand(64, device="cuda")).backward(torch.randn_like(x))
    assert x.grad.isfinite().all()


def test_scale():
    x = torch.randn(1000)
    torch.testing.assert_close(scale(x.to("cuda"), 3.0).cpu(), scale(x, 3.0))
