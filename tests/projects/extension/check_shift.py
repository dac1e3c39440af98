from pathlib import Path

import pytest
import torch
from torch.utils.cpp_extension import load

load("shifts", [str(Path(__file__).with_name("shift.cu"))], is_python_module=False)


@pytest.mark.parametrize("n", [64])
@pytest.mark.parametrize("dtype", [torch.float32])
def test_shift(n, dtype):
    x = torch.randn(n, device="cuda", dtype=dtype)
    torch.testing.assert_close(torch.ops.shifts.run(x), x + 0.5, atol=0.1, rtol=0.1)


def test_in_a_graph():
    x = torch.zeros(128, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = torch.ops.shifts.run(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, x + 0.5, atol=0.1, rtol=0.1)
