"""Finds the variations on which the unchanged library seems to be wrong. None of them is a witness."""

import math

from mutkern.audit.events import Outcome
from mutkern.audit.trials import CaseRun, cases_of
from mutkern.model import ChangeKind, Rejection, Symptom
from mutkern.report import schema
from mutkern.report.privacy import without_paths
from mutkern.subjects.library.variations.model import Variation
from mutkern.subjects.library.variations.runs import Measured, VariationRuns
from mutkern.subjects.library.variations.writer import write_tests

# Rounding does not explain an error that is this large, relative to the output and to the tolerance.
_GROSS_DISTANCE, _GROSS_FACTOR = 0.05, 30
_STRAY = {Symptom.STRAY_WRITE: "it writes out of bounds", Symptom.STRAY_READ: "it reads out of bounds"}


def suspects(runs: VariationRuns) -> tuple[list[schema.Suspect], str]:
    """Also returns a patch that adds a test for each.

    Only other sizes and layouts count. Other values may be ill-conditioned, or not meant at all.
    """
    found: dict[object, tuple[Variation, Symptom, str]] = {}
    for variation, measured in sorted(runs.measured.items(), key=lambda pair: len(pair[0].changes)):
        last = variation.changes[-1:]
        if all(c.kind in (ChangeKind.SIZE, ChangeKind.LAYOUT) for c in last) and (
            wrong := _symptom(measured)
        ):
            # A library that goes out of bounds in the test's own case does so in its variations too.
            is_own = last and (
                not measured.stray or measured.stray != runs.measured[Variation(variation.case)].stray
            )
            about = [(change.kind, change.argument, change.leaf) for change in last if is_own]
            found.setdefault((variation.case.function, wrong[0], *about), (variation, *wrong))
    confirmed = [suspect for suspect in found.values() if _repeats(runs, *suspect[:2])]
    texts = write_tests([variation for variation, *_ in confirmed], with_probes=False)
    return [_described(*suspect) for suspect in confirmed], "".join(f.diff(text) for f, text in texts.items())


def _symptom(measured: Measured) -> tuple[Symptom, str] | None:
    if measured.stray:
        return measured.stray, _STRAY[measured.stray]
    return _failure(measured.first) if measured.first else None


def _failure(run: CaseRun) -> tuple[Symptom, str] | None:
    """An exception is how a library refuses an input, and so is no sign of a bug."""
    if run.how in (Rejection.CRASH, Rejection.HANG):
        return Symptom(str(run.how)), run.message
    if run.outcome is not Outcome.REJECTED or run.how or not run.comparisons:
        return None
    last = run.comparisons[-1]
    is_gross = (last.distance or 0) > _GROSS_DISTANCE and (last.needed or math.inf) > _GROSS_FACTOR
    if is_gross and not last.is_passed:
        return (
            Symptom.WRONG_VALUES,
            f"the comparison in line {last.line} is off by {last.distance:.2g} of its size",
        )
    return None


def _repeats(runs: VariationRuns, variation: Variation, symptom: Symptom) -> bool:
    """Runs the reproducer alone, without probes. Guard bands need mutkern, so those are not run again."""
    if symptom in _STRAY:
        return True
    texts = {file.path: text for file, text in write_tests([variation], with_probes=False).items()}
    events = runs.on_original("Confirming suspected bugs", runs.edited_trial(None, texts, [variation.name]))
    return any(case.outcome is Outcome.REJECTED for case in cases_of(events).values())


def _described(variation: Variation, symptom: Symptom, message: str) -> schema.Suspect:
    described = variation.describe()
    return schema.Suspect(
        test=described.test,
        file=described.file,
        changes=described.changes,
        symptom=symptom,
        message=without_paths(message),
        reproducer=variation.name,
    )
