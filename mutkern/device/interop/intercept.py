"""Gives external code the CUDA that it expects, and sends the kernels that it launches to a runner."""

import contextlib
import functools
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
def intercept_launches(program: Program, launcher: Launcher, is_built: bool = False) -> Iterator[None]:
    """A context in which launches go to the launcher: CuPy's, and unless `is_built` those of extensions."""
    texts = [text for _, text in program.sources]
    has_cuda = any(map(is_cuda, texts))
    with contextlib.ExitStack() as stack:
        if launcher.device.is_simulated:
            stack.enter_context(fake_cuda(launcher.device.capability))
        if not is_built and (has_cuda or any("cpp_extension" in text for text in texts)):
            stack.enter_context(extensions.routed(launcher))
        if has_cuda or any("cupy" in text for text in texts):
            stack.enter_context(cupy_kernels.routed(launcher))
        yield


def load_external(program: Program, launcher: Launcher, keeps_addresses: bool = False) -> Callable[..., Any]:
    """Loads an external program, and returns its `kernel` function.

    That function always receives copies of its inputs as CUDA tensors, which are fake in the simulator.
    With `keeps_addresses`, it gets the same memory again if the caller passes the same memory again.
    """
    library = PrivateLibrary(program.library)
    with library.importable(), intercept_launches(program, launcher):
        function = program.load()
    place = "cpu" if launcher.device.is_simulated else "cuda"
    earlier: dict[int, torch.Tensor] = {}

    def placed(address: int, own: torch.Tensor) -> torch.Tensor:
        if keeps_addresses and own.device.type == place:
            return own
        is_known = address in earlier and earlier[address].shape == own.shape
        return earlier[address].copy_(own) if is_known else copy_of(own, place)

    @functools.wraps(function, updated=())
    def kernel(*args: Any, **kwargs: Any) -> Any:
        inputs = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
        with without_torch_modes():
            # Views of one tensor share one copy, or copying back would undo a kernel's update of the other.
            memory = {storage_bytes(x).data_ptr(): storage_bytes(x) for x in inputs}
            moved = {address: placed(address, own) for address, own in memory.items()}
            earlier.clear()
            earlier.update(moved if keeps_addresses and not all(x.is_cuda for x in inputs) else {})
            copies = {id(x): _view_in(moved[storage_bytes(x).data_ptr()], x) for x in inputs}
        keywords = {name: copies.get(id(x), x) for name, x in kwargs.items()}
        with library.importable(), intercept_launches(program, launcher):
            result = function(*(copies.get(id(x), x) for x in args), **keywords)
        if place == "cuda" and program.uses_streams and not inputs[0].is_cuda:
            _wait_for_device()  # a race with the copies below would be a false detection
        with without_torch_modes():
            for address, own in memory.items():
                if moved[address] is not own:
                    own.copy_(moved[address])
            given = {id(copies[id(x)]): x for x in inputs}

            def brought_back(y: torch.Tensor) -> torch.Tensor:
                own = given.get(id(y), y)  # an input that it returns is the caller's own
                return own.detach().to(inputs[0].device)

            return tree_map_only(torch.Tensor, brought_back, result)

    return kernel


def _view_in(memory: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return memory.view(like.dtype).as_strided(like.shape, like.stride(), like.storage_offset())
