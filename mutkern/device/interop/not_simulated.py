"""Recognises the errors that code gets only because its GPU is simulated. They are not its fault."""

import re
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from mutkern.device.base import NotSimulated
from mutkern.device.interop.fake_device import NoOp, PhiloxGenerator, Properties
from mutkern.device.interop.fake_streams import Event, Stream
from mutkern.errors import describe
from mutkern.patching import package_of
from mutkern.private_api import is_cuda_binding, without_torch_modes

# The messages of torch, Triton and NVIDIA's packages when they look for a real GPU or its driver.
_NO_CUDA = re.compile(
    r"not compiled with CUDA|dummy base class|Found no NVIDIA driver|without ATen_cuda"
    r"|libcuda\.so|libnvidia-ml|NVML Shared Library|CUDA driver version is insufficient|CUDA_HOME|have NCCL"
    r"|arguments from the 'CUDA' backend|not linked with support for cuda|type torch\.cuda\.\w+ not available"
)
# Those of torch when it has an operator for CUDA, but not for the CPU.
_NO_CPU_KERNEL = re.compile(
    r"arguments from the 'CPU' backend|\" not implemented for '|No viable backend|Unsupported dtype Half"
    r"|on CPU backend|for CPU backend|not supported on CPU"
)


def missing_on_cpu(error: Exception) -> NotSimulated | None:
    """Converts an error of a torch operator whose tensors the caller takes to be on the GPU."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    if package_of(frame) in ("torch", "mutkern") and _NO_CPU_KERNEL.search(str(error)):
        complaint = describe(error).partition(". This could be")[0]
        return NotSimulated(f"the simulator needs torch to have this operator for the CPU ({complaint})")
    return None


def stored_address(kernel: str, arguments: Sequence[Any]) -> NotSimulated | None:
    """Explains a crash of a kernel that was given the address of a tensor as a number, or in a table.

    The simulator has its own addresses, and holds only the tensors that are passed as pointers.
    """
    numbers = [value for value in arguments if isinstance(value, int)]
    with without_torch_modes():
        tables = (
            x for x in arguments if isinstance(x, torch.Tensor) and x.dtype in (torch.int64, torch.uint64)
        )
        numbers += [number for table in tables for number in table.flatten()[:64].tolist()]
    lines = Path("/proc/self/maps").read_text().splitlines()
    mapped = [[int(end, 16) for end in line.split()[0].split("-")] for line in lines]
    if any(low <= number < high for number in numbers if number >= 2**32 for low, high in mapped):
        return NotSimulated(f"{kernel} gets a `data_ptr()` as a number, which the simulator cannot follow")
    return None


def explained(error: BaseException) -> BaseException:
    """Returns NotSimulated if the error, or one that led to it, comes from the lack of a real GPU."""
    chain = [error]
    for link in chain:
        if isinstance(link, NotSimulated):
            return link
        if _needs_real_gpu(link):
            return NotSimulated(f"the simulator does not imitate this part of CUDA ({describe(link)})")
        if link.__cause__ and link.__cause__ not in chain:
            chain.append(link.__cause__)
    return error


def _needs_real_gpu(error: BaseException) -> bool:
    if isinstance(error, AttributeError):
        is_fake = isinstance(error.obj, NoOp | Stream | Event | PhiloxGenerator | Properties)
        return is_fake or is_cuda_binding(error.obj, error.name or "")
    return isinstance(error, Exception) and bool(_NO_CUDA.search(str(error)[:4000]))
