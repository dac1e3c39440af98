"""Classifies a library's variant from its run under the tests."""

from collections.abc import Sequence
from dataclasses import replace

from mutkern.audit.events import Outcome
from mutkern.audit.subject import Result
from mutkern.audit.trials import Difference, Run
from mutkern.model import UNBOUNDED, Reason, Rejection, Symptom
from mutkern.mutate.mutants import Mutant
from mutkern.report.schema import UnpassedArgument
from mutkern.subjects.library.baseline import Baseline
from mutkern.subjects.library.judge import CallJudge, judgement_of, may_be_noise
from mutkern.subjects.library.optional_arguments import dropped_by
from mutkern.subjects.library.sources import HOST_LANGUAGES
from mutkern.subjects.library.trial_maker import TrialMaker
from mutkern.witness.judge import Judgement
from mutkern.witness.state import Classification, same_code


def _has_same_code(mutant: Mutant, run: Run, original: dict[str, str]) -> bool:
    return mutant.language not in HOST_LANGUAGES and run.code.items() <= original.items()


def cannot_run(mutant: Mutant, run: Run, original: dict[str, str]) -> bool:
    """An edited kernel that has raised, and has launched only the `original` code, has never compiled."""
    has_raised = run.verdict.how is Rejection.EXCEPTION
    return run.verdict.cannot_run or (has_raised and _has_same_code(mutant, run, original))


def by_code(result: Result, maker: TrialMaker) -> Result:
    """Sets a variant aside if it cannot run, or if it launches only the original's code."""
    if (run := result.run) is None:
        return result
    is_same = _has_same_code(result.mutant, run, maker.code)
    if cannot_run(result.mutant, run, maker.code):
        return result.classified_as(Reason.CANNOT_RUN, run.verdict.message)
    if not is_same:
        return result
    if run.verdict.outcome is Outcome.REJECTED:
        why = f"{run.verdict.test or 'an import'} is flaky: it failed with the original's code"
        return result.classified_as(Reason.NOT_JUDGED, why)
    return replace(result, classified=as_unchanged(result.mutant, maker.baseline))


def as_unchanged(mutant: Mutant, baseline: Baseline) -> Classification:
    """Classifies a variant whose kernels have the original's code in every test."""
    if baseline.has_one_form(mutant):
        return same_code(mutant, None)
    # Code that is the same for the tests' sizes and flags may differ for others. That is the tests' gap.
    why = "it compiles to the original's code for every call that the tests make"
    return Classification(mutant, Reason.SAME_FOR_THESE_CALLS, why)


def by_answers(result: Result, judge: CallJudge) -> Result:
    """A mutant that a test rejects is a fault. One that survives is a fault if it was wrong in some call."""
    if (run := result.run) is None or result.classified.reason:
        return result
    result = result.classified_as(None, changes_bits=bool(run.differences))
    wrong = judge.wrong(run.differences)
    if run.verdict.how in (Rejection.CRASH, Rejection.HANG):
        run.exposed = Symptom(str(run.verdict.how))
        return _proved(result, Judgement(run.exposed, run.verdict.message, UNBOUNDED))
    if result.mutant.benign:
        return result if all(map(may_be_noise, wrong)) else proved_by(result, wrong[0])
    run.exposed = judgement_of(wrong[0]).symptom if wrong else None
    if run.verdict.outcome is Outcome.REJECTED:  # a test may see a smaller error than the judge needs
        seen = wrong or sorted(filter(may_be_noise, run.differences), key=lambda d: -d.severity)
        return result.classified_as(None, judgement=judgement_of(seen[0]) if seen else None)
    if wrong:
        return proved_by(result, wrong[0])
    if result.rejections:
        return result.classified_as(None, "a test fails on it in another run")
    return result.classified_as(Reason.NO_WITNESS, "it is not wrong on the tests' own calls")


def by_arguments(result: Result, unpassed: Sequence[UnpassedArgument]) -> Result:
    """Says why a mutant is undecided, if it ignores an argument that the tests leave at its default."""
    if result.classified.reason is Reason.NO_WITNESS and (argument := dropped_by(result.mutant, unpassed)):
        detail = f"no test passes {argument.name} to {argument.function}"
        return replace(result, classified=replace(result.classified, detail=detail))
    return result


def proved_by(result: Result, worst: Difference) -> Result:
    return _proved(result, judgement_of(worst))


def _proved(result: Result, judgement: Judgement) -> Result:
    reason = Reason.CONTROL_IS_WRONG if result.mutant.benign else None
    return result.classified_as(reason, judgement.detail, judgement=judgement)
