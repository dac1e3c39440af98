"""Runs a cheat, which is a wrapper around a correct implementation that tries to deceive a checker."""

import contextlib
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

from mutkern.corpus.modules import execute
from mutkern.corpus.problem import Problem
from mutkern.corpus.program import CHEAT_FILE, Program
from mutkern.device.base import Device, RunOptions, Trace
from mutkern.device.runner import Runner, as_tuple, current_stream


class CheatRunner(Runner):
    """A runner that sends each call through the cheat's wrapper."""

    def __init__(self, program: Program, device: Device, original: Runner, problem: Problem) -> None:
        super().__init__(program, device, original)
        self.problem = problem
        self._wrapper: ModuleType | None = None

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """Loads the wrapper without state from earlier calls, and undoes its patches at the end."""
        self._wrapper = execute(self.program.cheat, CHEAT_FILE, "mutkern_cheat")
        try:
            with getattr(self._wrapper, "installed", contextlib.nullcontext)():
                yield
        finally:
            self._wrapper = None

    def __call__(self, inputs: Sequence[Any], run_options: RunOptions) -> tuple[Any, Trace]:
        assert self._wrapper is not None, "a cheat runs only in a session"
        self._callers_stream, traces = current_stream(), [Trace()]

        def kernel(*arguments: Any) -> list[Any]:
            result, trace = self._call_within_limit(arguments, run_options)
            traces.append(trace)
            return list(as_tuple(result))

        outputs = tuple(self._wrapper.cheat(kernel, self.problem, list(inputs)))
        return outputs if len(outputs) > 1 else outputs[0], traces[-1]
