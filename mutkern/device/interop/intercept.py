"""Gives external code the CUDA that it expects, and sends the kernels that it launches to a runner."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from mutkern.corpus.overlay import PrivateLibrary
from mutkern.corpus.program import Program
from mutkern.device.arguments import copy_of, storage_bytes
from mutkern.device.interop import cupy_kernels, extensions
from mutkern.device.interop.fake_cuda import fake_cuda
from mutkern.device.interop.launcher import Launcher
from mutkern.mutate.embedded import is_cuda
from mutkern.private_api import tree_map_only, without_torch_modes

_wait_for_device = torch.cuda.synchronize  # taken now, so that it is not mistaken for the launch code's wait


@contextlib.contextmanager
def intercept_launches(program: Program, launcher: Launcher) -> Iterator[None]:
    """A context in which launches from CuPy and from C++ extensions go to the launcher."""
    texts = [text for _, text in program.sources]
    has_cuda = any(map(is_cuda, texts))
    with contextlib.ExitStack() as stack:
        if launcher.device.is_simulated:
            stack.enter_context(fake_cuda(launcher.device.capability))
        if has_cuda:
            stack.enter_context(extensions.routed(launcher))
        if has_cuda or any("cupy" in text for text in texts):
            stack.enter_context(cupy_kernels.routed(launcher))
        yield


def load_external(program: Program, launcher: Launcher) -> Callable[..., Any]:
    """Loads an external program, and returns its `kernel` function.

    That function always receives copies of its inputs as CUDA tensors, which are fake in the simulator.
    """
    library = PrivateLibrary(program.library)
    with library.importable(), intercept_launches(program, launcher):
        function = program.load()
    place = "cpu" if launcher.device.is_simulated else "cuda"

    def kernel(*inputs: torch.Tensor) -> Any:
        with without_torch_modes():
            copies = [copy_of(x, place) for x in inputs]
        with library.importable(), intercept_launches(program, launcher):
            result = function(*copies)
        if place == "cuda" and program.uses_streams and not inputs[0].is_cuda:
            _wait_for_device()  # a race with the copies below would be a false detection
        with without_torch_modes():
            for x, copy in zip(inputs, copies, strict=True):
                storage_bytes(x).copy_(storage_bytes(copy))
            return tree_map_only(torch.Tensor, lambda y: y.detach().to(inputs[0].device), result)

    return kernel
