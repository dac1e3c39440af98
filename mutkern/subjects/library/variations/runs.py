"""Runs variations. One says nothing about a mutant until the unchanged code and its controls pass it."""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import starmap
from pathlib import Path
from typing import Any

from mutkern.audit.checker import Task, Trial
from mutkern.audit.events import NO_TEST, Compared, Events, KernelEnded, Outcome, TestEnded, VariantFailed
from mutkern.audit.trials import CaseRun, Difference, Run, Trials, cases_of, launched_code
from mutkern.checkers.process.events import OperationsCounted
from mutkern.device.base import RunOptions
from mutkern.device.runner import step_limit
from mutkern.model import SEVERE, Discard, Rejection, Symptom
from mutkern.mutate.mutants import Mutant
from mutkern.subjects.library import classify
from mutkern.subjects.library.judge import CallJudge, may_be_noise
from mutkern.subjects.library.reach import Reach, Test
from mutkern.subjects.library.recording import AnswerStored, CompareAnswers, StoreAnswers
from mutkern.subjects.library.trial_maker import TrialMaker
from mutkern.subjects.library.variations.model import Variation
from mutkern.subjects.library.variations.writer import by_path, write_tests
from mutkern.witness.judge import MARGIN

SEEDS = 3
ROOM = 0.3  # the share of its tolerance that a correct variant may need in a new case
_STRAYS = (Symptom.STRAY_WRITE, Symptom.STRAY_READ)
SANITIZED = RunOptions(sanitize=True)
# A tolerance is never set below these, since another device has other roundings and other random numbers.
_LEAST_EPSILONS, _LEAST_TOLERANCE, _LEAST_WITH_TF32 = 2, 1e-5, 2e-3
_TIMEOUT_FACTOR = 4  # a run has more cases than the tests do, and compiles more
_CHEAP_STEPS, _FEW_OPERATIONS, _COST_FACTOR = 30_000_000, 20_000, 4


@dataclass
class Measured:
    """What the correct variants did on one variation."""

    first: CaseRun | None = None  # of the original. None if it gave no verdict
    discard: Discard | None = Discard.NOT_RUN  # None while all that have run it have passed
    comparisons: list[Compared] = field(default_factory=list)
    operations: int = 0
    stray: Symptom | None = None
    compares_itself: bool = False
    reach: Reach | None = None
    judge: CallJudge = field(
        default_factory=lambda: CallJudge((), dict)
    )  # it gets its noise from the controls

    @property
    def has_reference(self) -> bool:
        return bool(self.comparisons) and not self.compares_itself

    @property
    def needed(self) -> float:
        return needed_by(self.comparisons)


def needed_by(comparisons: Iterable[Compared]) -> float:
    """The least factor of their tolerances with which all of them pass."""
    return max((comparison.needed or 0.0 for comparison in comparisons), default=0.0)


def safe_factor(comparisons: Sequence[Compared], may_use_tf32: bool) -> float:
    """The least power of ten, up to 1, by which the tolerances can be multiplied and still leave room."""
    factors = [MARGIN * needed_by(comparisons)]
    for comparison in comparisons:
        least = max(
            _LEAST_EPSILONS * comparison.epsilon, _LEAST_WITH_TF32 if may_use_tf32 else _LEAST_TOLERANCE
        )
        if largest := max((value for _, value in comparison.tolerances), default=0.0):
            factors.append(least / largest)
    return min(1.0, 10.0 ** math.ceil(math.log10(max(factors)) - 1e-9)) if len(factors) > 1 else 1.0


class VariationRuns:
    """`controls` are the correct variants that the tests accept."""

    def __init__(self, maker: TrialMaker, trials: Trials, controls: Sequence[Mutant]) -> None:
        self.maker, self.controls = maker, controls
        self.trials = replace(
            trials, timeout=trials.timeout or _TIMEOUT_FACTOR * (trials.default_timeout or 0) or None
        )
        self.measured: dict[Variation, Measured] = collections.defaultdict(Measured)
        self.convicted: dict[Mutant, Difference] = {}
        self.errors: set[str] = set()  # that the unchanged code has raised, perhaps for its earlier calls
        self.code: dict[str, str] = {}
        self._limits, self._sanitized, self.vetted = dict[str, int](), set[Variation](), set[Variation]()

    def trial(self, mutant: Mutant | None, variations: Sequence[Variation], **changes: Any) -> Trial:
        changes = {
            "recording": CompareAnswers(self.maker.folder, False),
            "stops_at_failure": False,
            **changes,
        }
        return self.edited_trial(
            mutant, by_path(write_tests(variations)), [v.name for v in variations], **changes
        )

    def edited_trial(
        self, mutant: Mutant | None, texts: Mapping[Path, str], tests: Sequence[str], **changes: Any
    ) -> Trial:
        limits = {NO_TEST: step_limit(0)} | self._limits if mutant else {}
        changes = {"recording": None, "step_limits": limits, **changes}
        return self.maker.trial(mutant, edited_tests=texts, tests=tuple(tests), **changes)

    def on_original(self, stage: str, trial: Trial) -> Events:
        """Runs each test, also those that come after one that ends its process or the GPU's context."""
        tests, events = list(trial.tests or ()), Events()
        while tests:
            parts = min(self.trials.pool.size, len(tests))
            shares = [replace(trial, tests=(*tests[n::parts],), stops_at_failure=False) for n in range(parts)]
            events = Events([*events.pairs(), *self.trials.events(stage, shares, may_fail=True).pairs()])
            left = [test for test in tests if test not in events.by_scope(TestEnded)]
            tests = left if len(left) < len(tests) else left[parts:]
        for scope, ends in events.by_scope(KernelEnded).items():
            self._limits[scope] = max(self._limits.get(scope, 0), step_limit(max(end.steps for end in ends)))
        return events

    def passing(self, variations: Iterable[Variation]) -> list[Variation]:
        """Those that the unchanged code passes once."""
        variations = list(dict.fromkeys(variations))
        if new := [variation for variation in variations if variation not in self.measured]:
            recording = StoreAnswers(self.maker.folder, False, self.maker.precision)
            # The cases as they are run first, and without a limit.
            usual = [m.operations for v, m in self.measured.items() if not v.changes]
            limit = max(_FEW_OPERATIONS, _COST_FACTOR * max(usual)) if usual else None
            trial = self.trial(None, new, task=Task.TRACE, recording=recording, most_operations=limit)
            events = self.on_original("Trying variations", trial)
            cases, self.code = cases_of(events), self.code | launched_code(events)
            self.errors |= {failure.message for failure in events.of(VariantFailed)}
            reach = Reach(events, [Test.of(name, events) for name in cases])
            for variation in new:
                self.measured[variation] = self._first_run(
                    variation, events, cases.get(variation.name), reach
                )
                if limit and self.measured[variation].operations >= limit:
                    self.measured[variation] = Measured(discard=Discard.TOO_SLOW)
        return [variation for variation in variations if not self.measured[variation].discard]

    def _first_run(self, variation: Variation, events: Events, run: CaseRun | None, reach: Reach) -> Measured:
        if run is None:
            return Measured()
        cost = sum(end.cost for end in events.of(KernelEnded, [variation.name]))
        is_cheap = cost <= max(_CHEAP_STEPS, _COST_FACTOR * self.maker.costs.get(variation.case.name, 0))
        answers = collections.Counter(stored.digest for stored in events.of(AnswerStored, [variation.name]))
        discard = None if is_cheap else Discard.TOO_SLOW
        if run.outcome is Outcome.REJECTED or run.how:
            has_failed = any(not comparison.is_passed for comparison in run.comparisons)
            discard = Discard.FAILED if has_failed or run.how is Rejection.CRASH else Discard.REFUSED
        elif run.outcome is Outcome.SKIPPED or not answers:
            discard = Discard.NOT_RUN
        operations = sum(counted.number for counted in events.of(OperationsCounted, [variation.name]))
        is_exact = {comparison.distance for comparison in run.comparisons} == {0.0}
        twice = is_exact and min((n for digest, n in answers.items() if digest), default=0) > 1
        return Measured(
            run, discard, list(run.comparisons), operations=operations, compares_itself=twice, reach=reach
        )

    def in_bounds(self, variations: Iterable[Variation]) -> list[Variation]:
        """Those that the unchanged code also runs cleanly with poison and guard bands."""
        variations = self.passing(variations)
        if new := [variation for variation in variations if variation not in self._sanitized]:
            self._sanitized.update(new)
            recording = StoreAnswers(self.maker.folder, True, self.maker.precision)
            trial = self.trial(None, new, recording=recording, run_options=SANITIZED)
            events = self.on_original("Trying variations under poison", trial)
            for variation in new:
                found = {stored.stray for stored in events.of(AnswerStored, [variation.name])}
                self.measured[variation].stray = next((stray for stray in _STRAYS if stray in found), None)
            for variation, measured in ((variation, self.measured[variation]) for variation in new):
                # A library that always reads a little too far would otherwise have no variation at all.
                if measured.stray not in (None, self.measured[Variation(variation.case)].stray):
                    measured.discard = Discard.OUT_OF_BOUNDS
        return self.passing(variations)

    def usable(self, variations: Iterable[Variation]) -> list[Variation]:
        """Those that the unchanged code also passes with other seeds, and that all controls pass."""
        variations = self.in_bounds(variations)
        if new := [variation for variation in variations if variation not in self.vetted]:
            self.vetted.update(new)
            self._run_correct_variants(new)
        return self.passing(variations)

    def _run_correct_variants(self, variations: Sequence[Variation]) -> None:
        seed, reached = (
            self.trials.seed,
            {c: some for c in self.controls if (some := self.reaching(c, variations))},
        )
        trials = [self.trial(None, variations, run_options=RunOptions(seed=1))]
        trials += [
            self.trial(None, variations, seed=seed + n, other_draws=n, recording=None)
            for n in range(1, SEEDS)
        ]
        runs = self.trials.run(
            "Trying variations on the controls", [*trials, *starmap(self.trial, reached.items())]
        )
        controls = {
            c: run for c, run in zip(reached, runs[SEEDS:], strict=True) if not self.never_ran(c, run)
        }
        for variation in variations:
            self._convict({control: differences_in(variation, run) for control, run in controls.items()})
        self.controls = [control for control in self.controls if control not in self.convicted]
        for variation in variations:
            own = {
                c: run for c, run in controls.items() if variation in reached[c] and c not in self.convicted
            }
            cases = [run.cases.get(variation.name) for run in (*runs[:SEEDS], *own.values())]
            measured, passed = (
                self.measured[variation],
                [case and case.outcome is Outcome.ACCEPTED for case in cases],
            )
            if not all(passed):
                measured.discard = Discard.CONTROL if all(passed[:SEEDS]) else Discard.OTHER_SEED
            measured.comparisons += [comparison for case in cases if case for comparison in case.comparisons]
            noise = {control: differences_in(variation, run) for control, run in own.items()}
            measured.judge = CallJudge(differences_in(variation, runs[0]), noise.copy)

    def _convict(self, found: Mapping[Mutant, Sequence[Difference]]) -> None:
        """One rule's controls may be wrong for this library. If two rules' are, the input is to blame."""
        far = {
            c: d for c, own in found.items() for d in own if c not in self.convicted and not may_be_noise(d)
        }
        if len({control.rule for control in far}) == 1:
            self.convicted |= {c: d for c, d in far.items() if d.severity > SEVERE}

    def never_ran(self, mutant: Mutant, run: Run) -> bool:
        """Whether a variant that no test reaches turns out not to work at all."""
        if self.maker.baseline.reaching(mutant) or run.verdict.message in self.errors:
            return False
        return classify.cannot_run(mutant, run, self.code)

    def reaching(self, mutant: Mutant, variations: Iterable[Variation]) -> list[Variation]:
        def reaches(variation: Variation) -> bool:
            reach = self.measured[variation].reach
            return reach is not None and any(test.name == variation.name for test in reach.reaching(mutant))

        return [*filter(reaches, variations)]

    def safe_factor(self, variation: Variation) -> float:
        return safe_factor(self.measured[variation].comparisons, variation.case.function.may_use_tf32)


def differences_in(variation: Variation, run: Run) -> list[Difference]:
    return [difference for difference in run.differences if difference.test == variation.name]
