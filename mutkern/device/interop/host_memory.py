"""Finds the memory that a pointer from C++ points into."""

import gc
import weakref
from typing import Any

import torch

from mutkern import private_api
from mutkern.device.arguments import storage_bytes
from mutkern.device.fresh_memory import UNINITIALISED, fill_fresh
from mutkern.device.interop.not_simulated import missing_on_cpu

# Every storage that an extension has seen, since C++ may keep a tensor from one call to the next.
_storages = weakref.WeakValueDictionary[int, torch.UntypedStorage]()


def remember(value: object) -> list[torch.UntypedStorage]:
    """Makes the tensors in a value known to `memory_from`, for as long as they live."""
    with private_api.without_torch_modes():
        tensors = (x for x in private_api.tree_leaves(value) if isinstance(x, torch.Tensor))
        storages = [x.untyped_storage() for x in tensors if x.layout == torch.strided and not x.is_meta]
    _storages.update({id(storage): storage for storage in storages})
    return storages


def memory_from(address: int, thoroughly: bool = False) -> torch.Tensor | None:
    """The bytes from an address to the end of the storage that holds it.

    A thorough search also finds a tensor of which Python has passed only the `data_ptr()`.
    """
    holders = [s for s in list(_storages.values()) if 0 <= address - s.data_ptr() <= s.nbytes()]
    if holders:
        # One may end where the next begins, and `from_blob` makes one inside another.
        storage = max(holders, key=lambda s: (s.data_ptr() + s.nbytes(), s.nbytes()))
        return storage_bytes(storage)[address - storage.data_ptr() :]
    if not thoroughly:
        return None
    remember([x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter)])
    return memory_from(address)


class Allocations(private_api.DispatchMode):
    """Fills and remembers the tensors that C++ code creates during one call."""

    def __init__(self, fill: int, is_simulated: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.fill, self.is_simulated = fill, is_simulated
        # Code often takes the pointer of a temporary, whose memory CUDA's allocator leaves in place.
        self.kept: list[object] = []
        self.tensors: list[torch.Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with private_api.without_torch_modes():  # the fake CUDA would take the results for host tensors
            try:
                result = func(*args, **(kwargs or {}))
            except RuntimeError as error:
                if self.is_simulated and (missing := missing_on_cpu(error)):
                    raise missing from None
                raise
            if func.overloadpacket.__name__ in UNINITIALISED:
                fill_fresh(result, self.fill)
        self.kept += remember(result)
        self.tensors += [result] if isinstance(result, torch.Tensor) else []
        return result
