"""Compares a mutant's outputs with the expected ones on one input. No cached judgement is used."""

import io
from pathlib import Path
from typing import Any

import torch

from mutkern.corpus import parameters
from mutkern.corpus.problem import Problem
from mutkern.corpus.program import Program
from mutkern.corpus.recipe import Recipe
from mutkern.device import any_broken
from mutkern.errors import MutkernError
from mutkern.files import write_atomically
from mutkern.mutate.mutants import Mutant
from mutkern.mutate.rule import SECOND_STREAM
from mutkern.witness.context import ProblemContext
from mutkern.witness.measure import LARGEST, MEASURES, distances
from mutkern.witness.observe import observe
from mutkern.witness.shrink import shrink
from mutkern.witness.state import ProblemState
from mutkern.workers.checkpoint import Checkpoint
from mutkern.workers.pool import Failure, Result

EXPORT_FORMAT = 1


def show_wrong(state: ProblemState, mutant: Mutant, make_small: bool, export: Path | None) -> dict[str, Any]:
    for stored in _stored_inputs(state, mutant):
        job, recipe = (state.context, mutant.program), stored
        if make_small:
            shrunk = state.pool.map("Shrinking", Checkpoint(any_broken).step, [(shrink, *job, stored)])
            recipe = _only(mutant, shrunk)
        result = _only(mutant, state.pool.map("Replaying", _compare, [(*job, recipe, export)]))
        if result["symptom"]:
            break
    return {"input": recipe.to_json(), "stored_input": stored.to_json(), **result}


def _stored_inputs(state: ProblemState, mutant: Mutant) -> list[Recipe]:
    record = state.store.get(mutant)
    closest = sorted(record.searches.values(), key=lambda search: -search.score)
    recipes = list(record.witnesses) or [search.best for search in closest if search.best][:1]
    if not recipes:
        raise MutkernError(
            f"{mutant.id} has no stored input; it was set aside, or `mutkern witness` has not seen it"
        )
    if state.context.target.device != "cuda":
        recipes = [recipe for recipe in recipes if not recipe.needs_gpu]
        if not recipes or mutant.needs == SECOND_STREAM:
            raise MutkernError(f"the witness of {mutant.id} needs a GPU")
    return recipes


def _only(mutant: Mutant, results: list[Result | Failure]) -> Result:
    if isinstance(result := results[0], Failure):
        raise MutkernError(f"cannot replay {mutant.id}: {result.reason}")
    return result


def _compare(
    context: ProblemContext, program: Program, recipe: Recipe, export: Path | None
) -> dict[str, Any]:
    judge = context.judge()
    form = judge.problem.form(recipe.choices)
    tensors = dict(zip(form.inputs, recipe.compact.build(form), strict=True))
    inputs = [_describe_input(name, x) for name, x in tensors.items()]
    if (case := judge.case(recipe)) is None:
        return {"symptom": None, "detail": "it is discarded on this device", "inputs": inputs, "outputs": []}
    noise, names = judge.noise(recipe), list(form.outputs)
    seen = observe(judge.runner(program), judge.inputs, recipe, case.expected)
    judgement = judge.check_observation(program, recipe, seen)
    outputs = []
    for i, (name, actual, wanted) in enumerate(zip(names, seen.outputs, case.expected, strict=False)):
        if not wanted.numel():
            continue
        worst = distances(actual, wanted).argmax()
        outputs.append(
            {
                "name": name,
                "error": seen.errors[MEASURES * i + LARGEST] if seen.errors else None,
                "noise": noise[MEASURES * i + LARGEST],
                "index": [int(n) for n in torch.unravel_index(worst, wanted.shape)] if wanted.ndim else [],
                "expected": float(wanted.flatten()[worst]),
                "actual": float(actual.flatten()[worst]),
            }
        )
    if export is not None:
        saved = {
            "format": EXPORT_FORMAT,
            "inputs": tensors,
            **({"choices": dict(recipe.choices)} if recipe.choices else {}),
            **({"parameters": _parameters(judge.problem, recipe.parameters)} if recipe.parameters else {}),
            "expected": dict(zip(names, case.expected, strict=True)),
            "actual": dict(zip(names, seen.outputs, strict=False)),
        }
        torch.save(saved, data := io.BytesIO())
        write_atomically(export, data.getvalue())
    return {"symptom": judgement.symptom, "detail": judgement.detail, "inputs": inputs, "outputs": outputs}


def _parameters(problem: Problem, kind: str) -> dict[str, torch.Tensor]:
    assert isinstance(problem.reference, parameters.ModuleReference)
    with parameters.using(kind):
        return problem.reference.varied_values()


def _describe_input(name: str, x: torch.Tensor) -> dict[str, Any]:
    least, most = map(float, x.double().aminmax()) if x.numel() else (None, None)
    return {"name": name, "shape": list(x.shape), "strides": list(x.stride()), "least": least, "most": most}
