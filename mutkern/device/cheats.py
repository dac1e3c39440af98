"""Runs a cheat, which is a wrapper around a correct implementation that tries to deceive a checker."""

import contextlib
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

from mutkern.corpus.choices import Choices
from mutkern.corpus.forms import Form, Returned
from mutkern.corpus.modules import execute
from mutkern.corpus.problem import Problem
from mutkern.corpus.program import CHEAT_FILE, Program
from mutkern.device.arguments import copy_of
from mutkern.device.base import Device, RunOptions, Trace
from mutkern.device.runner import Runner, current_stream


class CheatRunner(Runner):
    """A runner that sends each call through the cheat's wrapper."""

    def __init__(self, program: Program, device: Device, original: Runner, problem: Problem) -> None:
        super().__init__(program, device, original)
        self.problem = problem
        self._wrapper: ModuleType | None = None
        self._returned: dict[Choices, Returned] = {}

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """Loads the wrapper without state from earlier calls, and undoes its patches at the end."""
        self._wrapper = execute(self.program.cheat, CHEAT_FILE, "mutkern_cheat")
        try:
            with getattr(self._wrapper, "installed", contextlib.nullcontext)():
                yield
        finally:
            self._wrapper = None

    def __call__(
        self, inputs: Sequence[Any], run_options: RunOptions, form: Form | None = None
    ) -> tuple[Any, Trace]:
        assert self._wrapper is not None, "a cheat runs only in a session"
        self._callers_stream, traces = current_stream(), [Trace()]
        form, returned = form or self.problem.form(), list[Returned]()

        def copied(tensors: Sequence[Any]) -> list[Any]:
            return [copy_of(x) if n in form.updated else x for n, x in zip(form.inputs, tensors, strict=True)]

        # To a cheat, every kernel takes only tensors and returns new ones.
        def kernel(*arguments: Any) -> list[Any]:
            result, trace = self._call_within_limit(own := copied(arguments), run_options, form)
            traces.append(trace)
            returned.append(None if form.is_plain else form.returned_by(own, result))
            return list(form.outputs_of(own, result))

        outputs = tuple(self._wrapper.cheat(kernel, form, list(inputs)))
        if form.is_plain:
            return outputs if len(outputs) > 1 else outputs[0], traces[-1]
        if returned:
            self._returned[form.chosen] = returned[-1]
        elif form.chosen not in self._returned:  # a checker must not reject it for what it returns
            assert self.original is not None
            result, _ = self.original(own := copied(inputs), RunOptions(), form)
            self._returned[form.chosen] = form.returned_by(own, result)
        return form.answer(inputs, outputs, self._returned[form.chosen]), traces[-1]
