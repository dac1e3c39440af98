"""The tests on the unchanged library: which pass, what each reaches, and what the library answers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mutkern.audit.resume_log import ResumeLog
from mutkern.device import open_device
from mutkern.device.base import RunOptions
from mutkern.device.runner import HANG_FACTOR, MIN_STEP_LIMIT
from mutkern.errors import BaselineError, IncompleteError, MutkernError
from mutkern.library.journal import IMPORT, Notes
from mutkern.library.plan import Plan
from mutkern.library.preload import precompile, preload
from mutkern.library.project import place_of
from mutkern.mutate.mutants import Mutant
from mutkern.words import count
from mutkern.workers.local import LocalPool
from mutkern.workers.pool import Failure

Harness = Callable[[Plan], None]
_UNJUDGED = "its journal has an error"


class Trials:
    """Runs plans, each in a process that has run nothing else."""

    def __init__(self, pool: LocalPool, harness: Harness, timeout: float | None) -> None:
        self.pool, self.harness, self.timeout = pool, harness, timeout
        self._numbers = itertools.count()

    def run(
        self, stage: str, plans: Iterable[Plan], timeout: float | None = None, log: ResumeLog | None = None
    ) -> list[Notes | Failure]:
        named, log = [replace(plan, name=str(next(self._numbers))) for plan in plans], log or ResumeLog()
        results: dict[str, Notes | Failure] = {
            plan.name: Notes.from_json(kept) for plan in named if (kept := log.get(plan.key)) is not None
        }
        missing = [plan for plan in named if plan.name not in results]
        jobs = [(self.harness, plan) for plan in missing]
        for index, result in self.pool.stream(stage, _run, jobs, self.timeout or timeout, disposable=True):
            plan = missing[index]
            notes = Notes(plan.journal)
            results[plan.name] = notes if result is None or result.reason == _UNJUDGED else result
            if result is None:
                log.put(plan.key, notes.to_json())
        return [results[plan.name] for plan in named]

    def on_original(self, stage: str, plans: Iterable[Plan]) -> Notes:
        results = self.run(stage, plans)
        for result in results:
            if isinstance(result, Failure):
                raise IncompleteError(f"the tests gave no verdict on the unchanged code: {result.reason}")
        return Notes.joined(result for result in results if isinstance(result, Notes))

    def split(self, plan: Plan, tests: Sequence[str]) -> list[Plan]:
        parts = min(self.pool.size, len(tests))
        return [replace(plan, tests=tuple(tests[i::parts])) for i in range(parts)]


def _run(harness: Harness, plan: Plan) -> Failure | None:
    plan.journal.unlink(missing_ok=True)  # of an attempt that died
    harness(plan)
    if plan.target.device == "cuda":
        open_device(plan.target)  # raises if the GPU has gone, without which tests skip or fail
    # A test that ran out of memory, say, gets another try.
    return Failure(_UNJUDGED) if "error" in dict(Notes(plan.journal).all("failure")) else None


@dataclass(frozen=True)
class Test:
    name: str
    seconds: float
    scopes: tuple[str, ...]  # its own, and those of the shared fixtures that it uses


class Baseline:
    def __init__(self, trials: Trials, plan: Plan) -> None:
        self._trials, self.plan = trials, plan
        self.collected = self._collect()
        self._survey = trials.on_original(
            "Running the tests", trials.split(replace(plan, task="survey"), self.collected)
        )
        outcomes = {test: values[0] for test, values in self._survey.by_scope("outcome").items()}
        tests = [self._test(name, *outcomes[name][2:]) for name in self.collected if name in outcomes]
        self.skipped = [test.name for test in tests if outcomes[test.name][0] == "skipped"]
        reaching = [test for test in tests if test.name not in self.skipped and self._launches_any(test)]
        self.failing = [t.name for t in tests if outcomes[t.name][0] == "failed" and t not in reaching]
        self._require_usable(reaching, outcomes)
        self.tests = reaching
        self._preload(self._survey)
        choices: dict[str, dict[str, str]] = {}
        for kernel, key, config in self._survey.all("choice"):
            choices.setdefault(kernel, {}).setdefault(key, config)
        raised = self._survey.by_scope("failure").items()
        provoked = frozenset((scope, message) for scope, own in raised for _, message in own)
        self.plan = replace(plan, choices=choices, provoked=provoked)

    def _collect(self) -> list[str]:
        notes = self._trials.on_original("Collecting tests", [replace(self.plan, tests=(), task="collect")])
        for complaint in notes.all("broken"):
            raise MutkernError(f"the tests cannot be collected: {complaint}")
        if not (tests := [test for listed in notes.all("tests") for test in listed]):
            raise MutkernError("no tests were collected")
        self._preload(notes)
        return tests

    def _preload(self, notes: Notes) -> None:
        if imports := [name for own in notes.all("imports") for name in own]:
            preload(self._trials.pool, self.plan, imports)

    def _test(self, name: str, seconds: float, fixtures: list[str]) -> Test:
        shared = (s for s in self._survey.scopes if s.startswith("fixture ") and s.split()[1] in fixtures)
        return Test(name, seconds, (name, *shared))

    def _seen(self, test: Test, kind: str) -> list[Any]:
        by_scope = self._survey.by_scope(kind)
        return [value for scope in (IMPORT, *test.scopes) for value in by_scope.get(scope, ())]

    def _launches_any(self, test: Test) -> bool:
        lines = self._survey.by_scope("line")
        in_files = {name for _, _, name in self._kernels}
        return bool(
            self._seen(test, "function")
            or any(not in_files.isdisjoint(names) for names in self._seen(test, "cuda"))
            or any(scope in lines for scope in test.scopes)
        )

    @property
    def _kernels(self) -> list[tuple[str, int, str]]:
        return self.plan.project.kernels

    def _require_usable(self, reaching: list[Test], outcomes: dict[str, Any]) -> None:
        _require_passing(self._survey, [test.name for test in reaching])
        if missing := [test for test in self.collected if test not in outcomes]:
            _require_passing(self._survey, list(outcomes))
            raise IncompleteError(f"{missing[0]} was collected once, but did not run the next time")
        if len(self.skipped) == len(outcomes):
            reason = outcomes[self.skipped[0]][1].removeprefix("Skipped: ")
            raise BaselineError(f"every test was skipped, so there is nothing to score ({reason})")
        if not reaching or (self._kernels and not self._sees_a_launch()):
            _require_passing(self._survey, self.failing)
            unread = [n for n in self.plan.project.names.values() if n not in self._survey.all("read")]
            cause = f": they never load {unread[0]}. Is another copy of it installed?" if unread else ""
            skipped = f" ({count(len(self.skipped), 'test')} skipped)" if self.skipped else ""
            raise BaselineError(f"no test{skipped} calls a kernel in the mutated files{cause}")

    def _sees_a_launch(self) -> bool:
        return any(self._survey.all(kind) for kind in ("function", "cuda"))

    def record(self) -> None:
        """Twice: the second run poisons fresh memory, which shows what the library leaves unwritten."""
        names = [test.name for test in reversed(self.tests)]  # another order, to notice tests that need one
        plan = replace(self.plan, task="record")
        notes = self._trials.on_original("Recording answers", self._trials.split(plan, names))
        _require_passing(notes, names)
        precompile(self._trials.pool, plan)
        sanitize = replace(plan, run_options=RunOptions(sanitize=True))
        self._trials.run("Recording answers under poison", self._trials.split(sanitize, names))
        self.code, self.calls = set(notes.all("code")), len(set(notes.all("call")))
        work = notes.by_scope("work")
        self._costs = {scope: sum(cost for _, cost, _ in launches) for scope, launches in work.items()}
        steps = {scope: max(steps for steps, *_ in launches) for scope, launches in work.items()}
        limits = {scope: max(MIN_STEP_LIMIT, HANG_FACTOR * most) for scope, most in steps.items()}
        self.plan = replace(self.plan, step_limits=limits or {IMPORT: MIN_STEP_LIMIT})

    @property
    def files(self) -> list[Path]:
        """The user's own that the tests import or read, other than those that are mutated."""
        return sorted({Path(name) for name in self._survey.all("uses")})

    def signatures(self) -> list[Any]:
        plans = self._trials.split(replace(self.plan, task="describe"), [test.name for test in self.tests])
        by_test = self._trials.on_original("Recording calls", plans).by_scope("signature")
        return [signature for test in sorted(by_test) for signature in by_test[test]]

    def cost(self, test: Test) -> int:
        """In the kernels' steps, which unlike seconds are the same in every run."""
        return sum(self._costs.get(scope, 0) for scope in test.scopes)

    def reaching(self, mutant: Mutant) -> list[Test]:
        place = place_of(mutant)
        if isinstance(place, str):
            return self._launching(mutant.file, place, mutant.language == "cuda")
        if place is None:
            return self.tests
        return [
            t for t in self.tests if any(f == mutant.file and n in place for f, n in self._seen(t, "line"))
        ]

    def _launching(self, file: str, function: str, is_cuda: bool) -> list[Test]:
        if is_cuda:
            return [test for test in self.tests if any(function in used for used in self._seen(test, "cuda"))]
        return [test for test in self.tests if [file, function] in self._seen(test, "function")]

    def unreached_kernels(self) -> list[tuple[str, int, str]]:
        return [
            (file, line, name)
            for file, line, name in self._kernels
            if not self._launching(file, name, False) + self._launching(file, name, True)
        ]

    def has_one_form(self, mutant: Mutant) -> bool:
        """Whether the code that the tests compile is all the code that the edit can be in."""
        return mutant.language == "cuda" and mutant.function in self._survey.all("unspecialised")


def _require_passing(notes: Notes, tests: Sequence[str]) -> None:
    for test in tests:
        for how, message in notes.by_scope("failure").get(test, ()):
            if how == "error":
                raise IncompleteError(
                    f"{test} cannot be run here: {message}. Leave it out with `-- --deselect`"
                )
    outcomes = notes.by_scope("outcome")
    if failed := [test for test in tests if test in outcomes and outcomes[test][0][0] == "failed"]:
        others = f", and so do {len(failed) - 1} more" if len(failed) > 1 else ""
        raise BaselineError(
            f"{failed[0]} fails on the unchanged code ({outcomes[failed[0]][0][1]}){others}. "
            "A failing test would seem to detect every fault"
        )
