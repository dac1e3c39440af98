"""One problem's suite: fitted to some faults and controls, written out, and audited on the others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from mutkern import cache
from mutkern.audit.engine import Audit
from mutkern.audit.subject import Result
from mutkern.audit.trials import Trials
from mutkern.checkers.function import FunctionChecker
from mutkern.corpus.loader import PROBLEM_FILE
from mutkern.corpus.program import Program
from mutkern.errors import BaselineError, MutkernError
from mutkern.model import FAULTS, Status
from mutkern.mutate.mutants import Mutant
from mutkern.subjects.corpus.subject import CorpusPlanner
from mutkern.suite.emit import Input, emit_checker
from mutkern.suite.fit import Fit, Goal, one_call_can_show
from mutkern.suite.folder import MARK
from mutkern.suite.hardest import hardest
from mutkern.suite.matrix import Matrix
from mutkern.suite.purpose import purpose
from mutkern.witness.classify import classify
from mutkern.witness.state import Classification, ProblemState
from mutkern.workers.pool import Failure

HELD_OUT = 0.3


@dataclass(frozen=True)
class Suite:
    """An emitted checker, and how it was fitted."""

    text: str  # empty if an existing checker needs no more inputs
    inputs: list[Input]
    optimal: bool
    candidates: int
    fitted: list[Classification]  # the faults in its kill matrix
    uncovered: list[Classification]


@dataclass(frozen=True)
class Scored:
    """A suite, with its results on the variants that it was not fitted to."""

    suite: Suite
    held_out: list[Result] = field(default_factory=list)
    cheats: list[Result] = field(default_factory=list)
    hardest: set[str] = field(default_factory=set)
    delay_only: set[str] = field(default_factory=set)
    left_out: dict[Program, tuple[Suite, list[Result]]] = field(default_factory=dict)


@dataclass(frozen=True)
class Builder:
    """Builds the suite of one problem."""

    state: ProblemState
    goal: Goal
    seed: int
    schedules: bool
    existing: FunctionChecker | None
    scratch: Path

    def build(
        self, chosen: Sequence[Mutant], score: bool, leave_out: bool, write: Callable[[str], None]
    ) -> Scored:
        """Fits and scores a suite. `write` gets the checker before the scoring, which takes the longest."""
        classifications = classify(self.state, chosen)
        matrix, originals = Matrix(self.state), self.state.loaded.originals
        earlier = self._audit_existing(classifications)
        held_out = [s for s in classifications if score and is_held_out(s.mutant, self.seed)]
        # Whether such a race shows without delays is luck, which does not carry over to another device.
        races = self._needing_delays([c for c in classifications if c.status is Status.FAULT])
        fittable = [classified for classified in classifications if classified.mutant.id not in races]
        fit, suite = self._fit(matrix, originals, _without(fittable, held_out), earlier)
        write(suite.text)
        if not score:
            return Scored(suite)
        cheats = [classified for classified in classifications if classified.mutant.cheat]
        results = self._audit(suite, [*held_out, *cheats], earlier)
        scored = Scored(suite, results[: len(held_out)], results[len(held_out) :])
        faults = sorted((r for r in scored.held_out if r.status in FAULTS), key=_likely_ease)
        single = [r.classified for r in faults if one_call_can_show(r.classified)]
        # Those that no single call can show are as hard as any.
        hard = hardest(fit, single) | {r.mutant.id for r in faults if r.classified not in single}
        missed = [r.classified for r in faults if r.status is Status.MISSED and r.mutant.id in races]
        delay_only = {f.mutant.id for f, row in zip(missed, fit.rows(missed), strict=True) if not row}
        scored = replace(scored, hardest=hard - delay_only, delay_only=delay_only)
        for original in originals if leave_out and len(originals) > 1 else ():
            own = [s for s in classifications if s.mutant.original == original and not s.mutant.cheat]
            others = [other for other in originals if other != original]
            _, blind = self._fit(matrix, others, _without(fittable, own), earlier)
            scored.left_out[original] = blind, self._audit(blind, own, earlier)
        return scored

    def _needing_delays(self, faults: Sequence[Classification]) -> set[str]:
        """Finds the faults whose witness shows nothing once it runs in the ordinary schedule."""
        delayed = {f.mutant: f.witness for f in faults if f.witness and f.witness.schedule != "ordinary"}
        jobs = [(m.program, [replace(witness, schedule="ordinary")]) for m, witness in delayed.items()]
        results = self.state.pool.map("Replaying without delays", self.state.context.confirm, jobs)
        pairs = zip(delayed, results, strict=True)
        return {mutant.id for mutant, found in pairs if not isinstance(found, Failure) and found[0] is None}

    def _audit_existing(self, classifications: Sequence[Classification]) -> dict[str, Result]:
        if self.existing is None:
            return {}
        audit = self._start_audit(self.existing)
        if rejected := next((original for original in audit.originals if not original.accepted_seeds), None):
            what = "rejects" if rejected.is_called else "never calls"
            raise BaselineError(f"{self.existing.path}: it {what} the correct {rejected.program.name}")
        return {r.mutant.id: r for r in audit.check_variants(classifications)}

    def _start_audit(self, checker: FunctionChecker) -> Audit:
        audit = Audit(CorpusPlanner(Trials(self.state.pool, checker, self.seed), [self.state]))
        audit.check_originals()
        return audit

    def _fit(
        self,
        matrix: Matrix,
        originals: Sequence[Program],
        classifications: Sequence[Classification],
        earlier: dict[str, Result],
    ) -> tuple[Fit, Suite]:
        loaded = self.state.loaded
        done = [result.classified for result in earlier.values() if result.status is Status.DETECTED]
        fit = Fit(matrix, originals, _without(classifications, done), self.goal)
        if not (fit.chosen or self.existing):
            raise MutkernError(f"{loaded.folder / PROBLEM_FILE}: its implementations agree on no input")
        left, inputs = fit.faults, list[Input]()
        for case, headroom in fit.headrooms().items():
            fit.try_on(left, [case])
            caught = [fault for fault in left if fit.kills(case, fault, headroom)]
            why = purpose(loaded.problem, case, caught, is_first=not inputs)
            inputs.append(Input(case, fit.noise.limits(headroom, case), headroom, why, len(caught)))
            left = _without(left, caught)
        text = ""
        if inputs:
            # The strongest that will serve, since every further call is another chance for a race to show.
            refilled = min(fit.chosen, key=lambda case: not fit.noise.answer_varies(case))
            note = f"{MARK} Each limit is 4 to 32 times the rounding noise of correct kernels."
            note += f" Run it beside {self.existing.path.name}, whose gaps it fills." if self.existing else ""
            text = emit_checker(loaded, inputs, fit.chosen.index(refilled), note, self.schedules)
        return fit, Suite(text, inputs, fit.optimal, len(fit.cases), fit.faults, left)

    def _audit(
        self, suite: Suite, classifications: Sequence[Classification], earlier: dict[str, Result]
    ) -> list[Result]:
        """Audits the emitted file itself. A rejection by the existing checker counts too."""
        results = {name: result for name, result in earlier.items() if result.rejections or not suite.text}
        if suite.text and (rest := [s for s in classifications if s.mutant.id not in results]):
            audit = self._start_audit(FunctionChecker(self.scratch / "checker.py", suite.text))
            found = audit.check_variants(rest)
            results |= {result.mutant.id: result for result in found}
        return [results[classified.mutant.id] for classified in classifications]


def is_held_out(mutant: Mutant, seed: int) -> bool:
    """Faults are held out by line. No cheat is, since an emitted checker's code was written against them."""
    unit = mutant.id if mutant.benign else (mutant.problem, mutant.file, mutant.line)
    return not mutant.cheat and int(cache.digest(seed, unit)[:8], 16) < HELD_OUT * 2**32


def _without(
    classifications: Sequence[Classification], unwanted: Sequence[Classification]
) -> list[Classification]:
    ids = {classified.mutant.id for classified in unwanted}
    return [classified for classified in classifications if classified.mutant.id not in ids]


def _likely_ease(result: Result) -> tuple[bool, int]:
    """The search tries the inputs that expose most faults first."""
    witness = result.classified.witness
    return result.status is Status.DETECTED, -result.classified.tried * bool(witness and witness.fills)
