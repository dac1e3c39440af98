"""The controller's side: each variant against the tests that reach it, then a judgement of survivors."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from mutkern.audit import estimate
from mutkern.audit.cause import Cause
from mutkern.audit.resume_log import ResumeLog
from mutkern.audit.run import TIMEOUT_FACTOR, TIMEOUT_SECONDS, Result
from mutkern.device.base import RunOptions
from mutkern.errors import BaselineError
from mutkern.library.baseline import Baseline, Test, Trials
from mutkern.library.journal import Notes
from mutkern.library.judge import Difference, Noise, differences
from mutkern.library.plan import Plan
from mutkern.mutate.mutants import Mutant
from mutkern.mutate.rule import SECOND_STREAM
from mutkern.witness.judge import Judgement
from mutkern.witness.state import Classification, why_skipped
from mutkern.words import same_code_as
from mutkern.workers.pool import Failure

# One mutant in this many runs first, to show which tests are the likely killers of the rest.
_SCOUTS = 6
_WATCHES = {"ordinary": "memory", "reverse": "schedule", "forward": "schedule"}
SAME_CODE = "it compiles to the original's code for every call that the tests make"


@dataclass(frozen=True)
class Verdict:
    status: str  # survived, killed, or one of the report's reasons to leave a mutant out
    reason: str = ""
    how: str | None = None
    test: str | None = None
    differences: list[Difference] = field(default_factory=list)
    tests_run: int = 0


class LibraryAudit:
    def __init__(self, trials: Trials, baseline: Baseline, explain: bool, log: ResumeLog) -> None:
        self._trials, self.baseline, self._explain, self._log = trials, baseline, explain, log
        self.verdicts: dict[Mutant, Verdict] = {}
        self._kills = collections.Counter[object]()

    def run(self, chosen: Sequence[Mutant], calibrators: Sequence[Mutant]) -> list[Result]:
        """The noise comes from `calibrators`, chosen or not: it must not depend on a selection."""
        live = self._live(chosen)
        if self.baseline.plan.target.device == "cpu":  # about half survive, and go through all of their tests
            seconds = sum(test.seconds for mutant in live for test in self.baseline.reaching(mutant)) / 2
            estimate.warn_if_long(seconds, len(live), self._trials.pool.size)
        # Timing chose them, and may not choose the same again.
        choices = self._log.get("choices") or self.baseline.plan.choices
        self._log.put("choices", choices)
        self.baseline.plan = replace(self.baseline.plan, choices=choices)
        self.baseline.record()
        faulty, controls = ([mutant for mutant in live if mutant.benign == flag] for flag in (False, True))
        again = self._try(
            "Auditing controls and a first sample", controls + faulty[::_SCOUTS], with_original=True
        )
        self._try("Auditing", [mutant for mutant in faulty if mutant not in self.verdicts])
        self._confirm_killers()
        noise = Noise(again, lambda: self._calibrate(calibrators))
        results = {mutant: self._judge(mutant, noise) for mutant in chosen}
        self._watch(results, noise)
        if self._explain:
            self._blame_comparisons(results, noise)
        return list(results.values())

    def _live(self, mutants: Sequence[Mutant]) -> list[Mutant]:
        """Gives a verdict to those that need no run, and returns the others that have none."""
        for mutant in mutants:
            if why := why_skipped(mutant, self.baseline.plan.target):
                self.verdicts[mutant] = Verdict("skipped", why)
            elif not self.baseline.reaching(mutant):
                self.verdicts[mutant] = Verdict(
                    "skipped" if mutant.benign else "undecided", "no test reaches it"
                )
        return [mutant for mutant in mutants if mutant not in self.verdicts]

    def _calibrate(self, calibrators: Sequence[Mutant]) -> dict[Mutant, list[Difference]]:
        self._try("Measuring noise", self._live(calibrators))
        return {control: self.verdicts[control].differences for control in calibrators}

    def _plan(self, mutant: Mutant, **changes: object) -> Plan:
        def promise(test: Test) -> tuple[int, ...]:
            kills = (self._kills[place, test.name] for place in _neighbourhoods(mutant))
            return *(-number for number in kills), self.baseline.cost(test)

        tests = tuple(test.name for test in sorted(self.baseline.reaching(mutant), key=promise))
        plan = self.baseline.plan
        task = "run" if mutant.races_the_recorder else "compare"
        plan = replace(plan, program=plan.project.with_mutant(mutant), tests=tests, task=task)
        return replace(plan, **{"stops_at_failure": True, **changes})  # type: ignore[arg-type]

    def _run(self, stage: str, plans: list[Plan]) -> list[Notes | Failure]:
        seconds = sum(test.seconds for test in self.baseline.tests)
        return self._trials.run(stage, plans, TIMEOUT_SECONDS + TIMEOUT_FACTOR * seconds, self._log)

    def _try(self, stage: str, mutants: list[Mutant], with_original: bool = False) -> list[Difference]:
        """Returns how the original differs from its own recorded answers, under another timing."""
        plans = [self._plan(mutant) for mutant in mutants]
        if with_original:
            tests = tuple(test.name for test in self.baseline.tests)
            plans.append(
                replace(self.baseline.plan, tests=tests, task="compare", run_options=RunOptions(seed=7919))
            )
        results = self._run(stage, plans)
        for mutant, plan, notes in zip(mutants, plans, results, strict=False):
            verdict = self.verdicts[mutant] = self._verdict(mutant, plan, notes)
            if verdict.status == "killed" and not mutant.benign:
                self._kills.update((place, verdict.test) for place in _neighbourhoods(mutant))
        if not with_original:
            return []
        self._require_accepted(plans[-1], results[-1], "in a second run")
        return _verdict(plans[-1], results[-1]).differences

    def _verdict(self, mutant: Mutant, plan: Plan, notes: Notes | Failure) -> Verdict:
        verdict = _verdict(plan, notes)
        if isinstance(notes, Failure) or mutant.language == "python" or verdict.status not in _RAN:
            return verdict
        if not set(notes.all("code")) <= self.baseline.code:
            return verdict
        if verdict.status == "killed":
            return Verdict("error", f"{verdict.test} is flaky: it failed with the original's code")
        # Code that is the same for the tests' sizes and flags may differ for others. That is their gap.
        if self.baseline.has_one_form(mutant):
            return Verdict("equivalent", same_code_as("the original"))
        return replace(verdict, status="equivalent" if mutant.benign else "undecided", reason=SAME_CODE)

    def _confirm_killers(self) -> None:
        """A test that needs another to run before it would fail on every mutant."""
        killers = sorted({v.test for v in self.verdicts.values() if v.test})
        plans = [
            replace(self.baseline.plan, tests=(test,)) for test in killers if len(self.baseline.tests) > 1
        ]
        for plan, notes in zip(plans, self._run("Confirming the killing tests", plans), strict=True):
            self._require_accepted(plan, notes, "when it runs alone")

    def _require_accepted(self, plan: Plan, notes: Notes | Failure, when: str) -> None:
        if (verdict := _verdict(plan, notes)).status != "survived":
            what = verdict.test or "a test"
            raise BaselineError(f"{what} fails on the unchanged code {when}: {verdict.reason}")

    def _judge(self, mutant: Mutant, noise: Noise) -> Result:
        verdict = self.verdicts[mutant]
        is_caught = verdict.status == "killed" and not mutant.benign
        wrong = [] if is_caught else noise.wrong(verdict.differences)
        classified = _standing(mutant, wrong, bool(verdict.differences))
        if verdict.status not in _RAN:
            return Result(classified, verdict.status, verdict.reason)
        if mutant.benign and (verdict.how in ("crash", "hang") or not all(d.is_believable for d in wrong)):
            return Result(classified, "convicted", _describe(wrong[0]) if wrong else verdict.reason)
        if verdict.status == "killed":
            return Result(
                classified, "rejected" if mutant.benign else "detected", verdict.reason, verdict.how
            )
        if mutant.benign:
            return Result(classified, "accepted")
        if not wrong:
            return Result(classified, "undecided", "it is not wrong on the tests' own calls")
        cause = _BY_SYMPTOM.get(wrong[0].symptom or "")
        return _miss(classified, wrong[0], cause and replace(cause, subject=wrong[0].function))

    def _watch(self, results: dict[Mutant, Result], noise: Noise) -> None:
        """The same calls again, with poison, guard bands and other schedules."""
        for schedule, cause in _WATCHES.items():
            open_cases = [
                mutant
                for mutant, result in results.items()
                if result.status == "undecided" and self.verdicts[mutant].status == "survived"
                if mutant.family == "sync" or (mutant.family != "precision" and schedule == "ordinary")
            ]
            run_options = RunOptions(sanitize=True, schedule=schedule)
            plans = [
                self._plan(mutant, run_options=run_options, task="compare", stops_at_failure=False)
                for mutant in open_cases
            ]
            for mutant, notes in zip(open_cases, self._run("Watching survivors", plans), strict=True):
                if isinstance(notes, Failure):
                    results[mutant] = Result(Classification(mutant, "error"), "error", notes.reason)
                elif wrong := noise.wrong(differences(notes)):
                    name = "schedule" if mutant.needs == SECOND_STREAM else cause
                    why = Cause(name, subject=wrong[0].function)
                    results[mutant] = replace(_miss(_standing(mutant, wrong), wrong[0], why), exposed=None)

    def _blame_comparisons(self, results: dict[Mutant, Result], noise: Noise) -> None:
        """If the tests also pass when the wrong elements are grossly wrong, they never look at them."""
        misses = [m for m, result in results.items() if result.status == "missed" and not result.cause]
        found = [noise.wrong(self.verdicts[mutant].differences) for mutant in misses]
        plans = []
        for mutant, wrong in zip(misses, found, strict=True):
            plan, scopes = self._plan(mutant), {difference.test for difference in wrong}
            tests = [t.name for t in self.baseline.reaching(mutant) if not scopes.isdisjoint(t.scopes)]
            spoilt = frozenset(difference.key for difference in wrong)
            plans.append(replace(plan, task="spoil", spoilt=spoilt, tests=tuple(tests) or plan.tests))
        outcomes = self._run("Explaining misses", plans)
        for mutant, wrong, plan, notes in zip(misses, found, plans, outcomes, strict=True):
            if (status := _verdict(plan, notes).status) in _RAN:
                name = "tolerance" if status == "killed" else "unchecked-output"
                cause = Cause(name, subject=f"{wrong[0].output} of {wrong[0].function}")
                results[mutant] = replace(results[mutant], cause=cause)


_RAN = ("survived", "killed")
_BY_SYMPTOM = {
    "changed-input": Cause("memory", "inputs"),
    "wrong-shape": Cause("unchecked-output", "form"),
    "exception": Cause("unchecked-output", "errors"),
}


def _neighbourhoods(mutant: Mutant) -> list[object]:
    """From the nearest."""
    function = (mutant.file, mutant.function)
    return [(mutant.file, mutant.line), (function, mutant.family), function]


def _verdict(plan: Plan, notes: Notes | Failure) -> Verdict:
    if isinstance(notes, Failure):
        return Verdict("error", notes.reason)
    outcomes: Mapping[str, list[list[str]]] = notes.by_scope("outcome")
    test = next((test for test, (outcome, *_) in outcomes.items() if outcome[0] == "failed"), None)
    anywhere, ran = (
        dict(notes.all("failure")),
        Verdict("", differences=differences(notes), tests_run=len(outcomes)),
    )
    if "error" in anywhere:
        return Verdict("error", anywhere["error"])
    if "hang" in anywhere:  # on a real GPU the test would never have ended
        return replace(ran, status="killed", reason=anywhere["hang"], how="hang", test=test)
    if broken := notes.all("broken"):
        return Verdict("unviable", anywhere.get("unviable", broken[0]))
    if test is None:
        unrun = [name for name in plan.tests or () if name not in outcomes]
        return Verdict("error", f"{unrun[0]} did not run") if unrun else replace(ran, status="survived")
    # What an earlier test provoked on purpose has no bearing on this one.
    scopes = [scope for scope in notes.by_scope("failure") if scope == test or scope not in outcomes]
    failures = dict(failure for scope in scopes for failure in notes.by_scope("failure")[scope])
    if "unviable" in failures:
        return Verdict("unviable", failures["unviable"])
    how = next((how for how in ("crash", "exception") if how in failures), "rejected")
    return replace(ran, status="killed", reason=failures.get(how, outcomes[test][0][1]), how=how, test=test)


def _standing(mutant: Mutant, wrong: list[Difference], changes_bits: bool = True) -> Classification:
    judgement = Judgement(wrong[0].symptom or "wrong-values", severity=wrong[0].error) if wrong else None
    return Classification(
        mutant, "control" if mutant.benign else "fault", judgement=judgement, changes_bits=changes_bits
    )


def _miss(classified: Classification, worst: Difference, cause: Cause | None) -> Result:
    return Result(
        classified, "missed", _describe(worst), exposed=worst.symptom or "wrong-values", cause=cause
    )


def _describe(difference: Difference) -> str:
    what = f"{difference.output} of {difference.function}" if difference.output else difference.function
    how = difference.symptom or f"off by {difference.error:.1e} of its size"
    return f"{what}: {how}, in {difference.test or 'an import'}"
