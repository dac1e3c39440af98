"""Records the answers of a program that calls no Python: what it copies back from the device.

Whatever it leaves there may be scratch memory, in which two correct kernels can differ.
"""

from dataclasses import dataclass, field

import torch

from mutkern.audit.recorder import Recorder
from mutkern.device.native.runtime import Allocation, NativeLaunch, Runtime
from mutkern.ptx.rounding import arithmetic_epsilon
from mutkern.ptx.syntax import has_atomics
from mutkern.witness.measure import is_low_precision

_MOST_INPUT_BYTES, _MOST_UPLOADS, _MOST_OUTPUT_BYTES = 2**18, 64, 2**26


@dataclass(eq=False)
class _Contents:
    """What is known of the data in one allocation."""

    uploads: dict[int, bytes] = field(default_factory=dict)  # the start of each, by its address
    dtypes: dict[int, torch.dtype | None] = field(default_factory=dict)  # of the pointers into it
    sources: dict[Allocation, None] = field(default_factory=dict)  # that it was computed from
    function: str = ""  # of the mutated files, if one has had a part in that
    epsilon: float = 0.0  # of the coarsest arithmetic on the way. It is 0 until a kernel has written here
    has_atomics: bool = False  # on the way

    def dtype_of(self, start: int, size: int) -> torch.dtype | None:
        first = max((address for address in self.dtypes if address <= start), default=start)
        found = {dtype for address, dtype in self.dtypes.items() if first <= address < start + size}
        return found.pop() if len(found) == 1 else None


class CopiedAnswers:
    """Each copy to the host counts as one call. So does each wait, for managed memory."""

    def __init__(self, recorder: Recorder, checks_guard_bands: bool) -> None:
        self._recorder, self._checks_guard_bands = recorder, checks_guard_bands
        self._contents: dict[Allocation, _Contents] = {}
        self._unread: dict[Allocation, None] = {}  # managed memory that a kernel has had since the last wait

    def uploaded(self, runtime: Runtime, allocation: Allocation, address: int, host: int, size: int) -> None:
        if size == allocation.size or allocation not in self._contents:
            self._contents[allocation] = _Contents()
        if len(uploads := self._contents[allocation].uploads) < _MOST_UPLOADS or address in uploads:
            uploads[address] = runtime.process.read(host, min(size, _MOST_INPUT_BYTES))

    def launching(self, runtime: Runtime, launch: NativeLaunch, function: str) -> None:
        for allocation in (use.allocation for use in launch.uses):
            if allocation.is_managed and allocation not in self._unread:
                self.uploaded(runtime, allocation, allocation.address, allocation.address, allocation.size)
                self._unread[allocation] = None
        used = [(use, self._contents.setdefault(use.allocation, _Contents())) for use in launch.uses]
        sources = {source: None for use, data in used for source in (*data.sources, use.allocation)}
        function = function or next((data.function for _, data in used if data.function), "")
        epsilons = [arithmetic_epsilon(launch.kernel.ptx), *(data.epsilon for _, data in used)]
        rounded = (
            use.dtype for use, data in used if data.epsilon and use.dtype and is_low_precision(use.dtype)
        )
        epsilon = max([*epsilons, *(torch.finfo(dtype).eps for dtype in rounded)])
        is_atomic = has_atomics(launch.kernel.ptx) or any(data.has_atomics for _, data in used)
        for use, data in used:
            data.dtypes[use.address] = use.dtype or data.dtypes.get(use.address)
            if not use.is_read_only:
                data.sources, data.function, data.epsilon = sources, function, epsilon
                data.has_atomics = is_atomic

    def synchronised(self, runtime: Runtime) -> None:
        unread, self._unread = self._unread, {}
        for allocation in (a for a in unread if runtime.allocations.get(a.address) is a):
            self.downloaded(runtime, allocation, allocation.address, allocation.address, allocation.size)

    def downloaded(
        self, runtime: Runtime, allocation: Allocation, address: int, host: int, size: int
    ) -> None:
        data = self._contents.get(allocation)
        if not (
            data and data.function and (dtype := data.dtype_of(address, size)) and size >= dtype.itemsize
        ):
            return
        inputs = {f"input {n}": self._input(source) for n, source in enumerate(data.sources, 1)}
        if (call := self._recorder.begin(inputs)) is None:
            return
        output = _as_tensor(before := runtime.process.read(host, min(size, _MOST_OUTPUT_BYTES)), dtype)
        call.function, call.coverage, call.epsilon, call.trace.launches = data.function, None, data.epsilon, 1
        call.has_atomics = data.has_atomics
        call.trace.stray_write = self._checks_guard_bands and runtime.has_stray_writes([*data.sources])
        self._recorder.end(call, output, None)
        # An experiment on the checker corrupts the answer.
        if not before.startswith(after := output.view(torch.uint8).numpy().tobytes()):
            runtime.process.write(host, after)

    def _input(self, allocation: Allocation) -> torch.Tensor:
        data = self._contents[allocation]
        dtype = data.dtype_of(allocation.address, allocation.size)
        return _as_tensor(b"".join(data.uploads.values()), dtype or torch.uint8)


def _as_tensor(data: bytes, dtype: torch.dtype) -> torch.Tensor:
    whole = bytearray(data[: len(data) // dtype.itemsize * dtype.itemsize])
    return torch.frombuffer(whole, dtype=dtype) if whole else torch.zeros(0, dtype=dtype)
