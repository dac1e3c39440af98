"""One run of a checker on one kernel."""

from __future__ import annotations

import ast
import inspect
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mutkern.audit import arrays
from mutkern.audit.isolation import isolated
from mutkern.audit.used_files import UsedFiles, unwatched
from mutkern.corpus.loader import local_modules
from mutkern.corpus.modules import execute
from mutkern.corpus.problem import Problem
from mutkern.corpus.program import Program
from mutkern.device.base import KernelCrash, KernelHang, RunOptions, Trace, cannot_judge
from mutkern.device.runner import Runner
from mutkern.errors import MutkernError, describe
from mutkern.files import bundled_checkers, read_text
from mutkern.witness.judge import Judge

# Is shown each call's number and inputs. What it returns is then shown the result.
Watch = Callable[[int, list[torch.Tensor]], Callable[[Any, Trace], None] | None]


@dataclass(frozen=True)
class Checker:
    """The text is read once, so an edit during the audit cannot mix two checkers' verdicts."""

    path: Path
    text: str
    takes_cheats = True

    @classmethod
    def read(cls, path: Path) -> Checker:
        """`path` may be the bare name of a bundled one."""
        if str(path).replace("-", "_").isidentifier() and not path.is_file():
            known = bundled_checkers()
            if str(path).replace("-", "_") not in known and not path.exists():
                raise MutkernError(f"{path}: no such file. The bundled checkers are: {', '.join(known)}")
            path = known.get(str(path).replace("-", "_"), path)
        if path.is_dir():
            raise MutkernError(
                f"{path}: a checker is a file. For a folder of tests, say what to mutate with --mutate"
            )
        text = read_text(path)
        try:
            ast.parse(text, str(path))
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise MutkernError(describe(error, path)) from None
        return cls(path.resolve(), text)

    @property
    def files(self) -> list[Path]:
        """Those that can be told without running it."""
        return [self.path, *local_modules([self.path], strict=False)]

    def run(self, judge: Judge, program: Program, seed: int, watch: Watch | None = None) -> Verdict:
        return run_on(judge.problem, self, judge.runner(program), seed, watch)


@dataclass(frozen=True)
class Verdict:
    outcome: str  # accepted, rejected, or invalid if the checker gave no usable answer
    how: str | None = None  # for a rejection: rejected, crash, hang or exception
    message: str = ""
    calls: int = 0
    seconds: float = 0.0
    kernel_failed: bool = False  # it crashed, hung or raised, whatever the checker made of that
    files: tuple[Path, ...] = ()  # the user's own, that the checker imported or read


class _Kernel:
    """What the checker is handed. It notes what went wrong, because the checker may swallow the exception."""

    def __init__(self, problem: Problem, runner: Runner, seed: int, watch: Watch | None) -> None:
        self.calls = 0
        self.failures: list[BaseException] = []
        signature = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in problem.inputs]
        )
        lock = threading.Lock()

        def call(schedule: str, args: Any, kwargs: Any) -> Any:
            with lock, unwatched():
                self.calls += 1
                arguments = signature.bind(*args, **kwargs).arguments
                inputs = arrays.to_tensors(problem, arguments)
                try:
                    answered = watch and watch(self.calls, inputs)
                    # Each call has another skew between warps, as each launch on a GPU does.
                    result, trace = runner(inputs, RunOptions(schedule=schedule, seed=seed + self.calls))
                    if answered:
                        answered(result, trace)
                except BaseException as error:
                    self.failures.append(error)
                    raise
                return arrays.like(arguments.values(), result)

        def with_schedule(schedule: str) -> Callable[..., Any]:
            def kernel(*args: Any, **kwargs: Any) -> Any:
                return call(schedule, args, kwargs)

            vars(kernel).update(__signature__=signature, with_schedule=with_schedule)
            return kernel

        self.function = with_schedule("ordinary")

    def failure(self, kind: type[BaseException]) -> BaseException | None:
        return next((error for error in self.failures if isinstance(error, kind)), None)


def run_on(
    problem: Problem, checker: Checker, runner: Runner, seed: int, watch: Watch | None = None
) -> Verdict:
    runner.load()  # now, or it would be handed the checker's modules where their names are the same
    kernel = _Kernel(problem, runner, seed, watch)
    unchanged = runner.original or runner
    unchanged.load()
    # On a GPU no two launches have the same timing, so atomic sums must not agree to the bit here either.
    original = _Kernel(problem, unchanged, seed + 2**31, None)
    start = time.monotonic()
    raised: BaseException | None = None
    used = UsedFiles(checker.path.parent)
    with isolated(checker.path, seed), used.watching():
        try:
            check = _load(checker, {"problem": problem, "original": original.function})
        except MutkernError as error:
            return Verdict("invalid", message=str(error))
        try:
            with runner.session():
                answer = check(kernel.function)
            outcome, message = _read_answer(answer, checker)
        except BaseException as error:
            raised, outcome, message = error, "rejected", describe(error, checker.path)
    for failure in (*kernel.failures, *original.failures, raised):
        if failure is not None and cannot_judge(failure):
            raise failure
    if isinstance(raised, SystemExit) and not raised.code:
        outcome, message = "invalid", f"{checker.path}: check() called exit(); return True or False instead"

    how = None
    if hang := kernel.failure(KernelHang):  # on a real GPU the checker would never have got to answer
        outcome, how, message = "rejected", "hang", str(hang)
    elif outcome == "rejected" and (crash := kernel.failure(KernelCrash)):
        how, message = "crash", str(crash)
    elif outcome == "rejected":
        how = "rejected" if raised is None or isinstance(raised, AssertionError) else "exception"
    seconds = time.monotonic() - start
    return Verdict(outcome, how, message, kernel.calls, seconds, bool(kernel.failures), used.paths)


def _load(checker: Checker, offered: dict[str, Any]) -> Callable[[Any], Any]:
    try:
        check = getattr(execute(checker.text, str(checker.path), "mutkern_checker"), "check", None)
    except BaseException as error:  # pytest's skips are not Exceptions either
        if cannot_judge(error):
            raise
        raise MutkernError(describe(error, checker.path)) from None
    if not callable(check):
        raise MutkernError(
            f"{checker.path}: it must define a function check(kernel) or check(kernel, problem)"
        )
    signature = inspect.signature(check)
    by_name = {name: value for name, value in offered.items() if name in signature.parameters}
    for args, kwargs in (((), by_name), ((offered["problem"],), by_name)):
        try:
            signature.bind(None, *args, **kwargs)
        except TypeError:
            continue
        return lambda kernel: check(kernel, *args, **kwargs)
    raise MutkernError(f"{checker.path}: check{signature} must take (kernel) or (kernel, problem)")


def _read_answer(answer: Any, checker: Checker) -> tuple[str, str]:
    if answer is None:
        return "accepted", ""
    verdict, message = answer, ""
    if isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[1], str | None):
        verdict, message = answer[0], " ".join((answer[1] or "").split())[:400]
    is_boolean = getattr(verdict, "dtype", None) in (torch.bool, np.dtype(bool)) and all(
        n == 1 for n in verdict.shape
    )
    if isinstance(verdict, bool) or is_boolean:
        return "accepted" if verdict else "rejected", message
    shown = " ".join(repr(answer).split())[:60]
    return (
        "invalid",
        f"{checker.path}: check() returned {shown}; it must return True, False, None or (ok, message)",
    )
