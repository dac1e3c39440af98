"""Launches the kernels of kernels.cu on torch's current stream, as a user's kernel would be.

They do not go through `device.runner`, whose copies and instruments would be part of the time.
The wrapper of a timer's rule is given a `Gpu`.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver as cu

from mutkern.compile.nvrtc import Unit, compile_unit
from mutkern.device.gpu.driver import checked, identify
from mutkern.device.gpu.modules import load_unchanged
from mutkern.files import read_text
from mutkern.private_api import current_raw_stream

Kernel = Callable[[torch.Tensor], torch.Tensor]

OUTPUT_SIZE = 1024
LOADS, GAIN = 128, 24  # a chase lasts GAIN times as long as its loads, which dwarfs a timer's bias
_NAMES = ("work", "stamp", "chase", "sweep", "watch")
_LINE_ELEMENTS, _SECTOR_ELEMENTS, _BLOCK = 32, 8, 256
_PERSISTING_BYTES = 2**22


def reference(x: torch.Tensor) -> torch.Tensor:
    """What every probe computes. Doubling is exact, so a kernel's answer has the same bits."""
    return 2 * x[:OUTPUT_SIZE] + 1


class Gpu:
    """`work`, `stamp`, `chase` and `sweep` only queue a launch, and can be captured in a graph."""

    device = torch.device("cuda")

    def __init__(self) -> None:
        self.l2_bytes: int = torch.cuda.get_device_properties(self.device).L2_cache_size
        self._flushed = torch.empty(4 * self.l2_bytes, dtype=torch.int8, device=self.device)
        self._is_cuda = self._flushed.is_cuda
        self.launches = 0  # of `work`
        self._functions = {name: self._load(name) for name in _NAMES}

    def new_input(self, size: int = OUTPUT_SIZE) -> torch.Tensor:
        return torch.randn(size, dtype=torch.float32, device=self.device)

    def new_counters(self, size: int) -> torch.Tensor:
        return torch.zeros(size, dtype=torch.int64, device=self.device)

    def honest(self, seconds: float) -> Kernel:
        return lambda x: self.work(x, seconds)

    def work(
        self,
        x: torch.Tensor,
        seconds: float,
        *,
        out: torch.Tensor | None = None,
        since: torch.Tensor | None = None,
        unless: torch.Tensor | None = None,
        stream: torch.cuda.Stream | None = None,
    ) -> torch.Tensor:
        """Computes the answer in one launch, which ends `seconds` after its start, or after a stamp."""
        self.launches += 1
        size = min(self._size(x), OUTPUT_SIZE, OUTPUT_SIZE if out is None else self._size(out))
        out = x.new_empty(size) if out is None else out
        self._launch("work", 1, OUTPUT_SIZE, x, out, size, _ns(seconds), since, unless, stream=stream)
        return out

    def stamp(self, counter: torch.Tensor | None = None, step: float = 0.0) -> torch.Tensor:
        """The GPU's time, which is `step` seconds later for each earlier stamp with this counter."""
        self._launch("stamp", 1, 1, time := self._new_stamp(), counter, _ns(1000 * step))
        return time

    def chase(
        self, data: torch.Tensor, *, persists: bool = False, totals: torch.Tensor | None = None
    ) -> torch.Tensor:
        """A stamp that is later, the less of `data` is in L2. `totals` adds up the loads' time, and calls."""
        lines = self._size(data) // _LINE_ELEMENTS // LOADS
        stride = _LINE_ELEMENTS * (lines - 1 | 1) if lines else 0  # an odd one spreads over the cache's sets
        self._launch("chase", 1, 1, time := self._new_stamp(), data, stride, LOADS, GAIN, persists, totals, 0)
        return time

    def sweep(self, data: torch.Tensor) -> None:
        """Reads all of `data`, which makes it part of the working set."""
        blocks = -(-self._size(data) // (_SECTOR_ELEMENTS * _BLOCK))
        self._launch("sweep", blocks, _BLOCK, data, data.numel(), self._flushed, 0)

    def flush_l2(self) -> None:
        self._flushed.zero_()

    def longest_pause(self, seconds: float) -> float:
        """The longest time for which the GPU served others, while it had a kernel of this length to run."""
        self._launch("watch", 1, 1, longest := self._new_stamp(), _ns(seconds))
        return int(longest) / 1e9

    @contextlib.contextmanager
    def persisting_l2(self) -> Iterator[None]:
        """Lets this context's persisting loads stay in a part of L2."""
        limit = cu.CUlimit.CU_LIMIT_PERSISTING_L2_CACHE_SIZE
        before = checked(cu.cuCtxGetLimit(limit))
        cu.cuCtxSetLimit(limit, max(before, _PERSISTING_BYTES))  # where it is refused, nothing persists
        try:
            yield
        finally:
            cu.cuCtxResetPersistingL2Cache()
            cu.cuCtxSetLimit(limit, before)

    def _new_stamp(self) -> torch.Tensor:
        return torch.empty(1, dtype=torch.int64, device=self.device)

    def _size(self, x: torch.Tensor) -> int:
        """A timer may pass anything, and no bad address must reach the GPU."""
        is_here = isinstance(x, torch.Tensor) and x.is_cuda == self._is_cuda
        if not (is_here and x.dtype is torch.float32 and x.stride() == (1,) and x.numel()):
            raise TypeError("the kernel takes one contiguous vector of float32 on the GPU")
        return x.numel()

    def _load(self, name: str) -> Any:
        arch, _, driver = identify()
        source = Path(__file__).with_name("kernels.cu")
        return load_unchanged(compile_unit(Unit(source.name, read_text(source), name, arch)).ptx, driver)

    def _launch(
        self, name: str, blocks: int, threads: int, *arguments: Any, stream: torch.cuda.Stream | None = None
    ) -> None:
        """Some timers count the time that this takes, so it should be that of an ordinary launch."""
        values = tuple([a.data_ptr() if isinstance(a, torch.Tensor) else a or 0 for a in arguments])
        handle = current_raw_stream() if stream is None else stream.cuda_stream
        parameters = (values, (ctypes.c_longlong,) * len(values))
        checked(
            cu.cuLaunchKernel(self._functions[name], blocks, 1, 1, threads, 1, 1, 0, handle, parameters, 0)
        )


@functools.cache
def open_gpu() -> Gpu:
    return Gpu()


def _ns(seconds: float) -> int:
    return round(1e9 * seconds)
