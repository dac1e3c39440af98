"""A minimal kernel in each language, with which `mutkern doctor` checks that this machine can run kernels."""

from pathlib import Path

import torch

from mutkern.corpus.program import Program
from mutkern.device import Target, open_device
from mutkern.device.base import DeviceError, RunOptions
from mutkern.device.runner import Runner

_CUDA = (
    "__global__ void twice(const float* x, __half* y) { y[threadIdx.x] = __float2half(2 * x[threadIdx.x]); }"
)
_CUDA_LAUNCH = """
import torch, mutkern
def kernel(x):
    y = torch.empty_like(x, dtype=torch.float16)
    mutkern.launch("twice.cu", "twice", 1, 32, x, y)
    return y
"""
_TRITON = """
import torch, triton, triton.language as tl
@triton.jit
def twice(x, y):
    tl.store(y + tl.arange(0, 32), 2 * tl.load(x + tl.arange(0, 32)))
def kernel(x):
    y = torch.empty_like(x, dtype=torch.float16)
    twice[(1,)](x, y)
    return y
"""
LANGUAGES = {"cuda": (("twice.py", _CUDA_LAUNCH), ("twice.cu", _CUDA)), "triton": (("twice.py", _TRITON),)}


def self_test(target: Target, language: str) -> None:
    x = torch.arange(32.0)
    y, _ = Runner(Program(Path(__file__).parent, LANGUAGES[language]), open_device(target))([x], RunOptions())
    if not torch.equal(y.float(), 2 * x):
        raise DeviceError("the kernel ran, but its result is wrong")
