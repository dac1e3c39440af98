"""Runs a few lines of CUDA or Triton in a worker, where a GPU exception can do no harm."""

from pathlib import Path

import torch

from mutkern.corpus.program import Program
from mutkern.device import open_device
from mutkern.device.base import KernelCrash, KernelHang
from mutkern.device.runner import Runner
from mutkern.ptx.syntax import PtxError

_LAUNCH = """
import torch, mutkern
def kernel(x):
    y = torch.empty_like(x)
    mutkern.launch("k.cu", "k", 1, len(x), x, y)
    return y
"""
_TRITON = """
import torch, triton, triton.language as tl
@triton.jit
def k(x, y):
    t = tl.arange(0, 64)
    {}
def kernel(x):
    y = torch.empty_like(x)
    k[(1,)](x, y)
    return y
"""


def cuda(body):
    head = "__global__ void k(float* x, float* y) { int t = threadIdx.x; __shared__ volatile float s[64];"
    return Program(Path(), (("k.py", _LAUNCH), ("k.cu", f"{head}\n{body}\n}}")))


def triton(body):
    return Program(Path(), (("k.py", _TRITON.format(body)),))


def run(target, program, run_options, original):
    """The output for the input 1 to 64 and the trace, or the exception."""
    device = open_device(target)
    try:
        output, trace = Runner(program, device, Runner(original, device))(
            [torch.arange(1.0, 65.0)], run_options
        )
    except (KernelCrash, KernelHang, PtxError) as error:
        return error
    return output.tolist(), trace
