"""What one variation shows about one mutant."""

from dataclasses import dataclass

from msgspec import structs

from mutkern.audit.blame import Diagnosis, blame_memory
from mutkern.audit.events import Compared, Outcome
from mutkern.audit.trials import Difference, Run
from mutkern.model import UNBOUNDED, Aspect, Cause, ChangeKind, Rejection, Symptom
from mutkern.report import schema
from mutkern.subjects.library.judge import judgement_of
from mutkern.subjects.library.variations.model import Variation
from mutkern.subjects.library.variations.runs import VariationRuns, differences_in, needed_by
from mutkern.witness.judge import MARGIN, Judgement

_CAUSES = {
    ChangeKind.SIZE: (Cause.SHAPE, Aspect.SIZE),
    ChangeKind.ARGUMENT: (Cause.ARGUMENT, Aspect.OPTION),
    ChangeKind.DTYPE: (Cause.DTYPE, Aspect.OPTION),
    ChangeKind.VALUES: (Cause.VALUES, Aspect.PATTERN),
    ChangeKind.CONSTANT: (Cause.VALUES, Aspect.CONSTANT),
    ChangeKind.LAYOUT: (Cause.LAYOUT, Aspect.STRIDES),
    ChangeKind.GUARD_BANDS: (Cause.MEMORY, Aspect.POISON),
    ChangeKind.GRADIENT: (Cause.UNCHECKED_OUTPUT, Aspect.WHOLE),
}


@dataclass(frozen=True)
class Evidence:
    """The mutant is wrong on this variation."""

    variation: Variation
    judgement: Judgement
    fails: bool  # the test fails with the tolerances that it has
    tighter: float | None  # or else with this factor of them, which is safe
    nearest: Compared | None  # the comparison with the largest error
    differences: tuple[Difference, ...]

    @property
    def is_detected(self) -> bool:
        return self.fails or self.tighter is not None

    def is_detected_at(self, factor: float) -> bool:
        return self.fails or (self.tighter is not None and factor <= self.tighter * 1.001)

    @property
    def rank(self) -> tuple[int, ...]:
        """The best comes first: one that a test can detect, with the fewest changes."""
        return (
            not self.is_detected,
            self.variation.is_guarded,
            not self.variation.is_checked,
            len(self.variation.changes),
            not self.fails,
        )

    @property
    def diagnosis(self) -> Diagnosis:
        if not self.variation.changes:
            return Diagnosis(Cause.TOLERANCE, Aspect.SIZE)
        if self.judgement.symptom is Symptom.STRAY_WRITE:
            return blame_memory(Symptom.STRAY_WRITE)
        change = self.variation.changes[-1]
        return Diagnosis(*_CAUSES[change.kind], self.variation.label_of(change))

    def describe(self, runs: VariationRuns) -> schema.TestWitness:
        variation, measured, assertion = self.variation.describe(), runs.measured[self.variation], None
        if nearest := self.nearest:
            own = [comparison for comparison in measured.comparisons if comparison.line == nearest.line]
            slack, factor = self.variation.slack, 1.0 if self.fails else self.tighter
            assertion = schema.Assertion(
                file=variation.file,
                line=nearest.line,
                tolerances={name: float(f"{value / slack:.6g}") for name, value in nearest.tolerances},
                needed=needed_by(own) * slack if nearest.tolerances else None,
                factor=factor and factor * slack,
                compares_itself=measured.compares_itself,
            )
        fields = {"test": variation.test, "file": variation.file, "changes": variation.changes}
        return schema.TestWitness(**fields, fails=self.fails, assertion=assertion)  # type: ignore[arg-type]


def evidence_of(variation: Variation, run: Run, runs: VariationRuns) -> Evidence | None:
    """A test that fails within the noise of the correct variants proves nothing."""
    measured, case = runs.measured[variation], run.cases.get(variation.name)
    if case is None or measured.discard or case.outcome is Outcome.SKIPPED:
        return None
    if case.how is Rejection.EXCEPTION and case.message in runs.errors:
        return None
    fails, needed = case.outcome is Outcome.REJECTED, needed_by(case.comparisons)
    differences = sorted(differences_in(variation, run), key=lambda d: -d.severity)
    if measured.has_reference and variation.changes and not fails:
        # The reference has the last word on what may be right in several ways, such as the order of indices.
        differences = [
            d for d in differences if d.symptom is not Symptom.WRONG_SHAPE and "int" not in d.dtype
        ]
    safe, where = runs.safe_factor(variation), f"a variation of {variation.case.name}"
    # `needed` is known to a factor of three. The first factor that is certain to fail is the next below.
    factors = (10.0**-power for power in range(1, 7))
    tighter = next((f for f in factors if safe <= f * 1.001 and needed > 3.5 * f), None)
    if fails and case.how:
        judgement = Judgement(Symptom(str(case.how)), f"{case.message}, in {where}", UNBOUNDED)
    elif wrong := measured.judge.wrong(differences):
        judgement = judgement_of(_placed(wrong[0], where))
    elif differences and (fails or tighter) and needed > MARGIN * measured.needed:
        judgement = judgement_of(_placed(differences[0], where))
    elif fails and variation.is_guarded and all(comparison.is_passed for comparison in case.comparisons):
        judgement = Judgement(Symptom.STRAY_WRITE, f"it writes out of bounds, in {where}", UNBOUNDED)
    else:
        return None
    nearest = max(case.comparisons, key=lambda c: (c.needed or 0, c.distance or 0), default=None)
    return Evidence(variation, judgement, fails, None if fails else tighter, nearest, tuple(differences))


def _placed(difference: Difference, test: str) -> Difference:
    return structs.replace(difference, test=test)
