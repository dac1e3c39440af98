"""Runs a candidate. Unlike a mutant, it has no original to bound its steps, and may do anything in Python."""

from __future__ import annotations

import contextlib
import io
import math
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from mutkern.compile.kernel import NO_ATTRIBUTES, Attributes, Dim3, Kernel
from mutkern.corpus.forms import Form
from mutkern.corpus.program import Program
from mutkern.device.arguments import copy_of
from mutkern.device.base import Device, RunOptions, StepLimitReached, TooLarge, Trace
from mutkern.device.interop.intercept import load_external
from mutkern.device.runner import HANG_FACTOR, MIN_STEP_LIMIT, Runner
from mutkern.model import Symptom
from mutkern.patching import patched
from mutkern.verification import isolation
from mutkern.witness.observe import Misbehaved

_MOST_STEPS = 2**27  # of one warp, which takes a GPU some seconds


class CandidateRunner(Runner):
    def __init__(self, program: Program, device: Device) -> None:
        super().__init__(program, device)
        self.work = 0  # of the next call. One thread that does all of it alone is slow, but does not hang
        self.skips_kernels, self._changes = False, isolation.Changes()
        self.kernels: set[str] = set()  # that it has launched
        self.deadline = math.inf  # on the monotonic clock, after which it launches nothing
        # If it is a list, it gets the form, the addresses and the inputs of each call.
        self.calls: list[tuple[Form | None, list[int], list[torch.Tensor]]] | None = None

    def load(self) -> Callable[..., Any]:
        if self._function is None:
            self._function = load_external(self.program, self, keeps_addresses=True)
        return self._function

    def launch_compiled(
        self,
        kernel: Kernel,
        grid: Dim3,
        block: Dim3,
        shared: int,
        args: Sequence[Any],
        attributes: Attributes = NO_ATTRIBUTES,
    ) -> None:
        if time.monotonic() > self.deadline:
            raise TooLarge("its launches take more than the time limit")
        self.kernels.add(kernel.name)
        super().launch_compiled(kernel, grid, block, shared, args, attributes)

    def _call_within_limit(
        self, inputs: Sequence[Any], run_options: RunOptions, form: Form | None
    ) -> tuple[Any, Trace]:
        if self.calls is not None:
            self.calls.append(
                (form, [x.untyped_storage().data_ptr() for x in inputs], [*map(copy_of, inputs)])
            )
        wanted = max(MIN_STEP_LIMIT, HANG_FACTOR * self.work)
        options = replace(
            run_options,
            step_limit=min(wanted, _MOST_STEPS),
            tracks_streams=True,
            skips_kernels=self.skips_kernels,
        )
        try:
            with _quietly(), isolation.guarded(self._changes), _with_helpers(self.program):
                result, trace = self._call(inputs, options, form)
        except StepLimitReached:
            if wanted > _MOST_STEPS:
                raise TooLarge(f"a warp takes more than {_MOST_STEPS:,} steps") from None
            raise
        except SystemExit as error:
            raise RuntimeError(f"it calls exit({error.code!r})") from None
        if trace.unjoined:
            raise Misbehaved(Symptom.UNFINISHED, "it returns while another stream or thread is still at work")
        return result, trace


def _with_helpers(program: Program) -> contextlib.AbstractContextManager[Any]:
    """A function may import a module from beside its file only when it is called."""
    has_helpers = any(name.endswith(".py") for name, _ in program.sources[1:])
    return patched(sys, path=[str(program.folder), *sys.path]) if has_helpers else contextlib.nullcontext()


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """A candidate is called hundreds of times, so what it prints would bury the result."""
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
    ):
        yield
