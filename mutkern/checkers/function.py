"""A Python file with a function `check(kernel)` as the checker. It runs inside the worker."""

from __future__ import annotations

import functools
import inspect
import threading
import time
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mutkern.audit import arrays
from mutkern.audit.checker import Checker, Trial
from mutkern.audit.events import (
    CannotJudge,
    Events,
    FileUsed,
    ForkSafeEvents,
    Outcome,
    TestEnded,
    VariantCalled,
    VariantFailed,
)
from mutkern.audit.recorder import Recorder, Recording
from mutkern.checkers.isolation import isolated
from mutkern.checkers.used_files import UsedFiles, unwatched
from mutkern.corpus import parameters
from mutkern.corpus.choices import Choices
from mutkern.corpus.forms import Form, Returned
from mutkern.corpus.loader import local_modules
from mutkern.corpus.modules import execute
from mutkern.corpus.problem import Problem
from mutkern.corpus.program import Program
from mutkern.device.base import KernelCrash, KernelHang, RunOptions, Trace, cannot_judge
from mutkern.device.runner import Runner
from mutkern.errors import MutkernError, describe
from mutkern.files import bundled
from mutkern.model import Rejection
from mutkern.private_api import without_torch_modes
from mutkern.report.privacy import shown
from mutkern.scripts import no_check_function, read_checker

_Run = Callable[[list[torch.Tensor], RunOptions, Form], tuple[Any, Trace]]
_MOST_REMEMBERED_BYTES = 2**23
_NONE = inspect.Parameter.empty
# The original's answers, by input. A checker passes the same inputs in every experiment.
_answers: dict[tuple[Program, Choices, str], tuple[tuple[torch.Tensor, ...], Returned]] = {}


class FunctionChecker(Checker):
    """Holds the text of the file, so that an edit during the audit cannot mix two checkers' verdicts."""

    runs_in_worker = True

    def __init__(self, path: Path, text: str) -> None:
        self.path, self.text = path, text
        self.name, self.label, self.words = str(path), path.name, [shown(path)]
        self.is_preset = path.parent == bundled("oracles").resolve()

    @classmethod
    def read(cls, path: Path) -> FunctionChecker:
        """Reads a file, or a bundled checker if `path` is the bare name of one."""
        given = path
        path, text = read_checker(given)
        checker = cls(path.resolve(), text)
        checker.words = [shown(given)]
        return checker

    @functools.cached_property
    def files(self) -> list[Path]:
        return [self.path, *local_modules([self.path], strict=False)]

    def run(self, trial: Trial) -> Events:
        assert trial.context is not None
        judge, events = trial.context.judge(), ForkSafeEvents()
        problem, runner = judge.problem, judge.runner(trial.program)
        unchanged = runner.original or runner
        # They are loaded now, or they would be handed the checker's modules where the names are the same.
        runner.load()
        signature = _signature(problem, unchanged.load())
        run = _remembering(unchanged) if trial.answers_as_original else runner
        kernel = _Kernel(problem, signature, run, trial.seed, trial.recording, events)
        # On a GPU no two launches have the same timing, so atomic sums must not agree to the bit here either.
        original = _Kernel(problem, signature, unchanged, trial.seed + 2**31, None, Events())
        start, used = time.monotonic(), UsedFiles(self.path.parent)
        raised: BaseException | None = None
        with events.following_forks(), isolated(self.path, trial.seed), used.watching():
            try:
                check = _load(self, {"problem": problem, "original": original.function})
            except MutkernError as error:
                events.add(TestEnded(Outcome.INVALID, str(error)))
                return events
            try:
                with runner.session():
                    answer = check(kernel.function)
                outcome, message = _read_answer(answer, self)
            except BaseException as error:
                raised, outcome, message = error, Outcome.REJECTED, describe(error, self.path)
        for failure in (*kernel.failures, *original.failures, raised):
            if failure is not None and cannot_judge(failure):
                raise failure
        if isinstance(raised, unittest.SkipTest) or type(raised).__name__ in ("Skipped", "XFailed"):
            outcome = Outcome.ACCEPTED  # to a test runner, a skipped test is no failure
        if isinstance(raised, SystemExit) and not raised.code:
            outcome = Outcome.INVALID
            message = f"{self.path}: check() called exit(); return True or False instead"
        how = Rejection.CHECK if raised is None or isinstance(raised, AssertionError) else Rejection.EXCEPTION
        message = message.replace(f"{self.path.parent}/", "") if trial.mutant else message
        events.add(TestEnded(outcome, message, time.monotonic() - start, how=how))
        for path in used.paths:
            events.add(FileUsed(path))
        return events


class _Kernel:
    """Makes the function that the checker is handed. It notes errors, which the checker may swallow."""

    def __init__(
        self,
        problem: Problem,
        signature: inspect.Signature,
        run: _Run,
        seed: int,
        recording: Recording | None,
        events: Events,
    ) -> None:
        self.calls = 0
        self.failures: list[BaseException] = []
        lock, recorder = threading.Lock(), Recorder(recording, events)

        def call(schedule: str, args: Any, kwargs: Any) -> Any:
            with lock, unwatched():
                self.calls += 1
                events.add(VariantCalled())
                (bound := signature.bind(*args, **kwargs)).apply_defaults()
                form = arrays.form_of(problem, arguments := bound.arguments)
                inputs = arrays.to_tensors(form, arguments)
                named = dict(zip([*problem.inputs, *problem.arguments], form.in_full(inputs), strict=True))
                try:
                    with recorder.recording(named) as recorded:
                        # Each call has another skew between warps, as each launch on a GPU does.
                        run_options = RunOptions(schedule=schedule, seed=seed + self.calls)
                        recorded.result, recorded.trace = run(inputs, run_options, form)
                except BaseException as error:
                    self.failures.append(error)
                    if cannot_judge(error):  # a forked child has no other way to say so
                        events.add(CannotJudge(describe(error)))
                    elif isinstance(error, KernelCrash | KernelHang):
                        how = Rejection.CRASH if isinstance(error, KernelCrash) else Rejection.HANG
                        events.add(VariantFailed(how, str(error)))
                    raise
                return arrays.like(arguments.values(), recorded.result)

        def with_schedule(schedule: str) -> Callable[..., Any]:
            def kernel(*args: Any, **kwargs: Any) -> Any:
                return call(schedule, args, kwargs)

            vars(kernel).update(__signature__=signature, with_schedule=with_schedule)
            return kernel

        self.function = with_schedule("ordinary")


def _signature(problem: Problem, original: Callable[..., Any]) -> inspect.Signature:
    """Returns the declared parameters, with the defaults that the original's `kernel` has for them.

    Arguments come after the inputs, unless the original takes the same names in another order.
    """
    names, kind = [*problem.inputs, *problem.arguments], inspect.Parameter.POSITIONAL_OR_KEYWORD
    try:
        own = inspect.signature(original).parameters
    except ValueError:  # a function of a C++ extension has none
        own = inspect.Signature().parameters
    if problem.arguments and own.keys() >= set(names):
        names = [name for name in own if name in names]
    defaults = {name: None for name, spec in problem.inputs.items() if spec.optional or spec.when}
    defaults |= {name: own[name].default for name in names if name in own and own[name].default is not _NONE}
    # One with a default may come before one without. Python forbids that, but `bind` handles it.
    taken = [inspect.Parameter(name, kind, default=defaults.get(name, _NONE)) for name in names]
    return inspect.Signature(taken, __validate_parameters__=False)


def _remembering(original: Runner) -> _Run:
    def run(inputs: list[torch.Tensor], run_options: RunOptions, form: Form) -> tuple[Any, Trace]:
        with without_torch_modes():
            key = (original.program, form.chosen, arrays.exact_digest(inputs) + parameters.current())
        if key not in _answers:
            if sum(y.nbytes for answer, _ in _answers.values() for y in answer) > _MOST_REMEMBERED_BYTES:
                _answers.clear()
            result, _ = original(inputs, run_options, form)
            outputs = form.outputs_of(inputs, result)
            copies = tuple(y.cpu().clone(memory_format=torch.contiguous_format) for y in outputs)
            _answers[key] = copies, form.returned_by(inputs, result)
        with without_torch_modes():
            copies, returned = _answers[key]
            return form.answer(inputs, [y.to(inputs[0].device, copy=True) for y in copies], returned), Trace()

    return run


def _load(checker: FunctionChecker, offered: dict[str, Any]) -> Callable[[Any], Any]:
    try:
        check = getattr(execute(checker.text, str(checker.path), "mutkern_checker"), "check", None)
    except BaseException as error:  # pytest's skips are not Exceptions either
        if cannot_judge(error):
            raise
        raise MutkernError(describe(error, checker.path)) from None
    if not callable(check):
        raise no_check_function(checker.path)
    signature = inspect.signature(check)
    by_name = {name: value for name, value in offered.items() if name in signature.parameters}
    for args, kwargs in (((), by_name), ((offered["problem"],), by_name)):
        try:
            signature.bind(None, *args, **kwargs)
        except TypeError:
            continue
        return lambda kernel: check(kernel, *args, **kwargs)
    raise MutkernError(f"{checker.path}: check{signature} must take (kernel) or (kernel, problem)")


def _read_answer(answer: Any, checker: FunctionChecker) -> tuple[Outcome, str]:
    if answer is None:
        return Outcome.ACCEPTED, ""
    verdict, message = answer, ""
    if isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[1], str | None):
        verdict, message = answer[0], " ".join((answer[1] or "").split())[:400]
    is_array = getattr(verdict, "dtype", None) in (torch.bool, np.dtype(bool))
    is_boolean = is_array and all(size == 1 for size in verdict.shape)
    if isinstance(verdict, bool) or is_boolean:
        return Outcome.ACCEPTED if verdict else Outcome.REJECTED, message
    shown = " ".join(repr(answer).split())[:60]
    allowed = "True, False, None or (ok, message)"
    return Outcome.INVALID, f"{checker.path}: check() returned {shown}; it must return {allowed}"
