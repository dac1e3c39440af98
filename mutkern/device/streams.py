"""Follows the streams of one call, to tell whether the caller's stream waits for every kernel."""

import collections
import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch

from mutkern import monkeypatches
from mutkern.corpus.program import Program
from mutkern.device.fresh_memory import UNINITIALISED
from mutkern.device.interop import fake_cuda, fake_streams
from mutkern.patching import choose_by_caller, package_of, patched
from mutkern.private_api import tree_leaves, without_torch_modes

# Ways to wait for a stream, or to name one, that bypass the Python methods of `torch.cuda`.
_NOT_FOLLOWED = re.compile(
    r"\bcu(da)?(Device|Ctx|Stream|Event)(Synchronize|Wait|Query)|cuda(Memcpy|Free)\s*\(|device_synchronize"
    r"|CUDAEvent|CUDAStream[^}]*\.synchronize\(\);|\.item<|kCPU"
    r"|torch\.(Stream|Event|accelerator)\b|ExternalStream|cupy|CUDAGraph|cuda\.graph|make_graphed|torch\.compile"
)
# Functions of torch whose result the host needs, so that it waits for the current stream.
_WAITING = frozenset(
    [
        "item",
        "tolist",
        "numpy",
        "cpu",
        "cuda",
        "tensor",
        "as_tensor",
        "equal",
        "allclose",
        "is_nonzero",
        "nonzero",
        "argwhere",
        "masked_select",
        "unique",
        "unique_consecutive",
        "bincount",
        "repeat_interleave",
        "__bool__",
        "__int__",
        "__float__",
        "__index__",
        "__contains__",
        "__repr__",
        "__format__",
    ]
)
_MAYBE_NO_KERNEL = (*UNINITIALISED, "new", "__get__", "clone")  # the fake CUDA clones after a transfer

Clock = collections.Counter[int]  # for each stream, how many of its kernels come before some point


def can_follow(program: Program) -> bool:
    """Whether every launch of this program goes to torch's current stream, and every wait can be seen."""
    text = "\n".join(text for _, text in program.sources)
    names_no_stream = "<<<" in text and "getCurrentCUDAStream" not in text
    return not (names_no_stream or _NOT_FOLLOWED.search(text))


class StreamOrder:
    """Vector clocks for streams, events and the host."""

    def __init__(self, is_simulated: bool) -> None:
        self._is_simulated = is_simulated
        self._streams = collections.defaultdict[int, Clock](Clock)
        self._events: dict[Any, Clock] = {}
        self._host = Clock()
        self._callers = self._id()

    def add_kernel(self) -> None:
        stream = self._id()
        self._streams[stream][stream] += 1

    def add_torch_call(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Notes the kernel that a function of torch surely launched, or a wait that it may have made."""
        if self._id() == self._callers and self._streams.keys() <= {self._callers}:
            return
        with without_torch_modes():
            inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
            on_host = [fake_cuda.is_on_host(x) if self._is_simulated else x.is_cpu for x in inputs]
            names_device = any(isinstance(x, str | torch.device) for x in (*args, *kwargs.values()))
            is_transfer = len(set(on_host)) > 1 or (name == "to" and names_device)
            has_mask = name.endswith("item__") and any(x.dtype == torch.bool for x in inputs)
            if name in _WAITING or is_transfer or has_mask:
                self._host |= self._streams[self._id()]
            elif inputs and not any(on_host) and _is_computed(name, inputs, kwargs, result):
                self.add_kernel()

    def wait_for_device(self) -> None:
        for clock in self._streams.values():
            self._host |= clock

    @property
    def has_unjoined(self) -> bool:
        # If the code has left another stream current, the caller goes on in that one.
        seen = self._host | self._streams[self._callers] | self._streams[self._id()]
        return any(seen[stream] < clock[stream] for stream, clock in list(self._streams.items()))

    def _id(self, stream: Any = None) -> int:
        stream = stream or self._current()
        return int(stream.stream_id) if stream else 0

    def _current(self) -> Any:
        if self._is_simulated:
            return fake_streams.current_stream()
        return torch.cuda.current_stream() if torch.cuda.is_initialized() else None  # type: ignore[no-untyped-call]

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """A context in which waits are noted. It gives the caller its stream back."""

        def record(event: Any, stream: Any = None) -> None:
            self._events[event] = self._streams[self._id(stream)].copy()

        def wait(event: Any, stream: Any = None) -> None:
            self._streams[self._id(stream)] |= self._events.get(event, Clock())

        def wait_for_event(event: Any) -> None:
            self._host |= self._events.get(event, Clock())

        def wait_for_stream(stream: Any) -> None:
            self._host |= self._streams[self._id(stream)]

        def wait_for_real_device() -> None:
            # The frames are this one, the patch, torch.cuda.synchronize and its caller.
            if package_of(sys._getframe(3)) != "mutkern":
                self.wait_for_device()

        cuda: Any = fake_streams if self._is_simulated else torch.cuda
        before = self._current()
        with contextlib.ExitStack() as stack:
            if self._is_simulated:
                fakes = fake_streams.FUNCTIONS.items()
                functions = {name: choose_by_caller(fake, vars(torch.cuda)[name]) for name, fake in fakes}
                stack.enter_context(monkeypatches.torch_members({torch.cuda: functions | cuda.CLASSES}))
                stack.enter_context(patched(fake_streams, wait_for_device=self.wait_for_device))
            else:
                stack.enter_context(monkeypatches.after_device_wait(wait_for_real_device))
            # Code that asks whether work has ended is taken to ask until it has.
            of_events = {
                "record": record,
                "wait": wait,
                "synchronize": wait_for_event,
                "query": wait_for_event,
            }
            of_streams = {"synchronize": wait_for_stream, "query": wait_for_stream}
            stack.enter_context(monkeypatches.after_calls(cuda.Event, of_events))
            stack.enter_context(monkeypatches.after_calls(cuda.Stream, of_streams))
            try:
                yield
            finally:
                if self._id() != self._callers:
                    cuda.set_stream(before or cuda.default_stream())


def _is_computed(name: str, inputs: list[torch.Tensor], kwargs: dict[str, Any], result: Any) -> bool:
    """Whether a result was surely written by a kernel, unlike a view or a new, empty tensor."""
    if type(result) is not torch.Tensor or not result.numel() or name in _MAYBE_NO_KERNEL:
        return False
    if any(x.layout != torch.strided for x in (result, *inputs)):
        return False
    is_new = all(x.untyped_storage().data_ptr() != result.untyped_storage().data_ptr() for x in inputs)
    return is_new or name == "copy_" or kwargs.get("out") is not None
