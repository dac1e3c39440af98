"""The private and undocumented interfaces of torch, Triton, NumPy and CuPy that mutkern depends on.

Any release of those packages may change them. They are therefore named only here and in monkeypatches.py, and
tests/test_private_api.py checks each one against the installed versions.

Importing this module imports torch and Triton, so code that only reads reports must not import it.
"""

import contextlib
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils import _device, _python_dispatch, _pytree, _triton
from triton.backends.nvidia.compiler import CUDABackend as CUDABackend
from triton.runtime import _allocation
from triton.runtime.cache import FileCacheManager as FileCacheManager
from triton.runtime.cache import triton_key as triton_key

# torch

# A context in which no TorchFunctionMode, neither ours nor a checker's, sees the operations.
without_torch_modes = torch._C.DisableTorchFunction
# The same for a TorchDispatchMode, which also sees the operations that C++ code makes.
without_dispatch_modes = torch._C._DisableTorchDispatch
# The public setter imports torch's compiler, which takes seconds.
set_deterministic_algorithms = torch._C._set_deterministic_algorithms
deterministic_mode_fills_memory = torch._C._get_deterministic_fill_uninitialized_memory
# A mode sees this function when `Module.to` reads its arguments.
parse_to_arguments = torch._C._nn._parse_to
unpatched_data_ptr = torch._C.TensorBase.data_ptr
DefaultDevice = _device.DeviceContext
ConvolutionModule = torch.nn.modules.conv._ConvNd
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
torch_bindings = torch._C
count_dispatch_modes = torch._C._len_torch_dispatch_stack
OPERATOR_TYPES = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
# The file and the name of each function through which Python calls `torch.ops`.
TORCH_OPERATOR_CALLS = {
    (kind.__call__.__code__.co_filename, kind.__call__.__qualname__) for kind in OPERATOR_TYPES
}
# Libraries ask its `has_triton` whether to define their kernels.
triton_detection = _triton


def current_raw_stream() -> int:
    """The handle of the current stream. `torch.cuda.current_stream` takes as long as a launch."""
    return int(torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice()))


def spin_gpu(cycles: int) -> None:
    """Queues a kernel that only waits."""
    torch.cuda._sleep(cycles)  # type: ignore[no-untyped-call]


def active_torch_modes() -> list[TorchFunctionMode]:
    """The TorchFunctionModes that this thread has entered, outermost first."""
    return list(_get_current_function_mode_stack())  # type: ignore[no-untyped-call]


def set_active_torch_modes(modes: list[TorchFunctionMode]) -> None:
    """Replaces this thread's stack of TorchFunctionModes. The outermost mode comes first."""
    for _ in active_torch_modes():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def times_written(tensor: torch.Tensor) -> int:
    """How often an operator has written to a tensor or to a view of it, even if no value changed."""
    return tensor._version


def is_in_backward_pass() -> bool:
    """Whether autograd is running the calling code as part of a backward pass."""
    return torch._C._current_graph_task_id() != -1


def default_device_of(function: Any) -> torch.device | None:
    """The device that `torch.set_default_device` gives to the result of a function such as `torch.zeros`."""
    return _device.CURRENT_DEVICE if function in _device._device_constructors() else None


def cuda_key_set() -> Any:
    """What the dispatcher passes to a CUDA kernel that asks for its keys."""
    return torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)


def has_composite_kernel(operator: str) -> bool:
    """Whether an operator is defined by other operators, for the devices that have no kernel for it."""
    is_defined = torch._C._dispatch_has_kernel(operator)
    return is_defined and torch._C._dispatch_has_kernel_for_dispatch_key(
        operator, "CompositeImplicitAutograd"
    )


def is_cuda_binding(owner: object, name: str) -> bool:
    """Whether this is a member of torch's C++ module that only a build for CUDA has."""
    return owner is torch._C and name.lower().startswith(("_cuda", "_cudnn", "_nccl"))


class DispatchMode(_python_dispatch.TorchDispatchMode):  # type: ignore[no-untyped-call]
    """A TorchDispatchMode that does not make torch import its compiler, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


@contextlib.contextmanager
def own_torch_modes() -> Iterator[None]:
    """A context in which just the TorchFunctionModes that are entered inside it take effect."""
    outer = active_torch_modes()
    set_active_torch_modes([])
    try:
        with torch._C._EnableTorchFunction():
            yield
    finally:
        set_active_torch_modes(outer)


# Triton

# The module in which `get_cache_key` finds `triton_key`.
triton_cache = sys.modules[triton_key.__module__]


def triton_allocator() -> Any:
    """The function that `triton.set_allocator` was given. Without one, it is a function that raises."""
    return _allocation._allocator.get()


# NumPy, Hypothesis and CuPy


def seed_numpy_entropy(seed: int) -> None:
    """Makes `np.random.default_rng()` repeatable, although it is called without a seed."""
    vars(np.random.bit_generator)["randbits"] = random.Random(seed).getrandbits


def seed_hypothesis(seed: int) -> None:
    """Makes Hypothesis, if it has been imported, draw the same examples for every variant."""
    if core := sys.modules.get("hypothesis.core"):
        vars(core)["global_force_seed"] = seed
    # It also draws the constants in the user's sources, which a mutant changes.
    if hasattr(providers := sys.modules.get("hypothesis.internal.conjecture.providers"), "Constants"):
        vars(providers)["_get_local_constants"] = vars(providers)["Constants"]


def reset_cupy_generators() -> None:
    """Makes CuPy, if it has been imported, create new generators from the variable CUPY_SEED."""
    if generators := sys.modules.get("cupy.random._generator"):
        generators.reset_states()


def cupy_include_folders() -> list[Path]:
    """The folders of the headers that CuPy offers to kernels. The simulator's fake CuPy has none."""
    file = vars(sys.modules["cupy"]).get("__file__")
    return [Path(file).parent / "_core" / "include"] if file else []
