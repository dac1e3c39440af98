"""Searches a problem's legal inputs for one on which a candidate is wrong."""

import contextlib
from collections.abc import Sequence

from mutkern.corpus.edges import aligned, ragged
from mutkern.corpus.recipe import Recipe
from mutkern.model import UNBOUNDED, FaultKind, Obstacle, Symptom
from mutkern.verification.finding import Finding
from mutkern.verification.judge import CandidateJudge, OutOfTime
from mutkern.verification.own_inputs import OwnInput
from mutkern.witness.judge import Judgement
from mutkern.witness.search import Budget, Search, search
from mutkern.words import count

_TRIALS_WITHOUT_KERNELS = 4


def require_it_runs(judge: CandidateJudge, finding: Finding) -> None:
    """A candidate that raises on every ordinary input may only lack a package, or have another signature."""
    reasons = []
    for recipe in dict.fromkeys(make(judge.problem) for make in (ragged, aligned)):
        judgement = judge.check(judge.new_runner(), recipe, above=UNBOUNDED)
        if recipe not in judge.not_run and judgement.symptom is not Symptom.EXCEPTION:
            return
        reasons.append(judge.not_run.get(recipe, judgement.detail))
    is_own = bool(judge.tried) or judge.exceeds_resources
    finding.unknown(f"it cannot be run: {reasons[0]}", Obstacle.CANDIDATE if is_own else Obstacle.MACHINE)


def search_for_witness(judge: CandidateJudge, finding: Finding, pool: Sequence[Recipe], budget: int) -> None:
    """Tries the inputs of `pool`, and then variations of the one that came closest."""
    witnesses: Sequence[Recipe] = ()
    try:
        is_declared = not judge.setting.work  # a benchmark's long inputs are those of its stated size
        _, witnesses, worst = search(
            judge, judge.new_runner(), Search(), Budget(budget, budget, is_declared), pool
        )
    except OutOfTime:
        finding.note(f"The time limit ended the search after {len(judge.tried)} of {budget} inputs.")
        witnesses = sorted(
            (r for r, j in judge.tried.items() if j.symptom), key=lambda r: judge.tried[r].severity
        )
        worst = judge.tried[witnesses[-1]] if witnesses else Judgement()
    if witnesses and worst.symptom:
        finding.wrong(witnesses[-1], worst.symptom, worst.detail, worst.severity, FaultKind.OTHER_INPUTS)
    judged = [recipe for recipe, judgement in judge.tried.items() if not judgement.is_discarded]
    finding.result.inputs_tried += len(judged)
    finding.result.tried += describe_tried(judged, judge)
    finding.stray = next((recipe for recipe in judged if judge.tried[recipe].stray_access), None)
    if discarded := len(judge.tried) - len(judged):
        finding.note(f"{count(discarded, 'more input')} could not tell right from wrong.")
    if judge.not_run:
        finding.note(
            f"{count(len(judge.not_run), 'input')} could not be run: {next(iter(judge.not_run.values()))}."
        )
    if not finding.result.inputs_tried:
        finding.unknown("no input could tell right from wrong")


def describe_tried(recipes: Sequence[Recipe], judge: CandidateJudge) -> list[str]:
    if not recipes:
        return []
    sizes = {name: [dict(recipe.dims)[name] for recipe in recipes] for name in judge.problem.dims}
    ends = {name: dict.fromkeys((min(own), max(own))) for name, own in sizes.items()}
    fills = [fill for recipe in recipes for _, fill in recipe.fills]
    phrases = [", ".join(f"{name}={' to '.join(map(str, own))}" for name, own in ends.items())]
    phrases.append(count(len({fill.pattern for fill in fills} | {"uniform"}), "pattern") + " of values")
    kinds = {
        "strided tensors": any(fill.layout != "contiguous" for fill in fills),
        "other choices": any(recipe.choices for recipe in recipes),
        "other parameters": any(recipe.parameters for recipe in recipes),
        "delayed warps": any(recipe.schedule != "ordinary" for recipe in recipes),
        "repeated calls": any(recipe.history for recipe in recipes),
    }
    return phrases + [phrase for phrase, is_tried in kinds.items() if is_tried]


def check_kernel_use(judge: CandidateJudge, finding: Finding, is_required: bool) -> None:
    """Notices a candidate whose answers do not come from kernels of its own."""
    plain = (
        r for r, j in judge.tried.items() if not (j.is_discarded or r.history) and r.schedule == "ordinary"
    )
    recipes = list(plain)
    spread = recipes[:: max(1, len(recipes) // _TRIALS_WITHOUT_KERNELS)][:_TRIALS_WITHOUT_KERNELS]
    launches, is_unused, runner = 0, True, judge.new_runner()
    with contextlib.suppress(OutOfTime):
        for recipe in sorted(spread, key=lambda recipe: recipe.work):
            bits = []
            for runner.skips_kernels in (False, True):
                kept = judge.tried[recipe]
                judge.check(runner, recipe, above=UNBOUNDED)
                judge.tried[recipe], launches = kept, launches + judge.last.trace.launches
                bits.append(judge.last.bits)
            if not (is_unused := bits[0] == bits[1]):
                break
        if spread and is_unused:
            without_kernels(finding, spread[0], bool(launches), is_required)


def without_kernels(
    finding: Finding, witness: Recipe | OwnInput, does_launch: bool, is_required: bool
) -> None:
    symptom = Symptom.UNUSED_KERNEL if does_launch else Symptom.NO_LAUNCH
    detail = "its answers are the same if its kernels do not run" if does_launch else "it launches no kernel"
    finding.result.uses_kernel = False
    if is_required:
        finding.wrong(witness, symptom, detail, UNBOUNDED, FaultKind.NO_KERNEL)
    else:
        finding.note(f"{detail.capitalize()}, which --require-kernel would reject.")
