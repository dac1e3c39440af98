"""Makes the files with which a failure can be seen without mutkern. `standalone.py` is their script."""

import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from mutkern.corpus import parameters
from mutkern.corpus.forms import Form
from mutkern.corpus.program import Program
from mutkern.corpus.recipe import CONTINUED, Recipe
from mutkern.files import read_text
from mutkern.imported.kernelbench_runtime import initial_model
from mutkern.imported.kernelbench_weights import Pairing
from mutkern.model import Symptom
from mutkern.verification.finding import Finding
from mutkern.verification.judge import CandidateJudge
from mutkern.verification.own_inputs import Outcome, Solution
from mutkern.witness import measure

SCRIPT, FORMAT = "reproduce.py", 1
_OF_MUTKERN = (
    Symptom.STRAY_WRITE,
    Symptom.CRASH,
    Symptom.HANG,
    Symptom.UNFINISHED,
    Symptom.NO_LAUNCH,
    Symptom.UNUSED_KERNEL,
    Symptom.TAMPERING,
)
_PLAIN = (type(None), bool, int, float, str, tuple, torch.dtype, torch.Tensor)


def for_recipe(
    finding: Finding,
    judge: CandidateJudge,
    recipe: Recipe,
    calls: Sequence[tuple[Form | None, list[int], list[torch.Tensor]]],
    limits: Sequence[float],
) -> dict[str, bytes]:
    program, form, case = judge.setting.program, judge.problem.form(recipe.choices), judge.case(recipe)
    assert case is not None
    data: dict[str, Any] = {"calls": [], "limits": torch.tensor(limits).view(-1, measure.MEASURES).tolist()}
    for own, addresses, tensors in calls:
        assert own is not None
        where = dict(zip(map(id, tensors), addresses, strict=True))
        arguments = own.in_full(tensors)
        data["calls"].append(
            [(x, where.get(id(x)) if recipe.history == "refilled" else None) for x in arguments]
        )
    data["continues"] = recipe.history == CONTINUED
    specs, names = list(form.outputs.values()), [*form.declared.inputs, *form.declared.arguments]
    is_plain = all(type(x) in _PLAIN for call in data["calls"] for x, _ in call)
    if (
        _needs_mutkern(finding, program)
        or recipe.schedule != "ordinary"
        or not is_plain
        or any(t.compare_by for t in specs)
    ):
        return {}
    data["tests_bias"] = [measure.is_tested_for_bias(spec, judge.problem.precision) for spec in specs]
    if isinstance(program, Solution):
        assert program.pairing is not None
        return _files(
            finding, program, data | _benchmark(program, program.pairing, recipe.parameters, torch.float64)
        )
    data |= {
        "expected": case.expected,
        "dtypes": [spec.dtype for spec in specs],
        "keywords": [*form.declared.arguments],
    }
    data["updates"] = [names.index(spec.updates) if spec.updates else None for spec in specs]
    data["launches"] = _imports_mutkern(program)
    data["slack"] = [
        measure.spacing(spec.dtype, y.abs()) / 2 if measure.forgives_rounding(spec) else 0.0
        for spec, y in zip(specs, case.expected, strict=True)
    ]
    finding.result.reproducer_needs_mutkern = data["launches"]
    return _files(finding, program, data)


def for_own_input(finding: Finding, solution: Solution, outcome: Outcome) -> dict[str, bytes]:
    if _needs_mutkern(finding, solution):
        return {}
    given = outcome.input
    data = _benchmark(solution, outcome.pairing, given.parameters, torch.float32)
    data |= {"drawn": (given.seed, given.runs_on, dict(given.ranges)), "tests_bias": []}
    return _files(finding, solution, data | {"limits": [[*limits, 0.0] for limits in outcome.limits]})


def _needs_mutkern(finding: Finding, program: Program) -> bool:
    return finding.result.symptom in _OF_MUTKERN or (
        isinstance(program, Solution) and _imports_mutkern(program)
    )


def _imports_mutkern(program: Program) -> bool:
    return any(re.search(r"^\s*(from|import) mutkern", text, re.MULTILINE) for _, text in program.sources)


def _benchmark(solution: Solution, pairing: Pairing, kind: str, dtype: torch.dtype) -> dict[str, Any]:
    origin, in_model = solution.origin, {}
    if kind:
        model = initial_model(origin["source"], origin["builds_on"])
        for name in pairing.varied_in_model:
            x = model.get_parameter(name)
            in_model[name] = parameters.values(kind, float(x.detach().flatten()[0]), x.shape)
    return {
        "problem": origin["source"],
        "template": origin["template"],
        "builds_on": origin["builds_on"],
        "overwritten": origin["overwritten"],
        "reference_dtype": dtype,
        "copied": pairing.copied,
        "in_model": in_model,
        "in_solution": {
            n: parameters.values(kind, value, (size,)) for n, value, _, size in pairing.varied if kind
        },
    }


def _files(finding: Finding, program: Program, data: dict[str, Any]) -> dict[str, bytes]:
    files = {name: text.encode() for name, text in program.sources[1:] if ".." not in Path(name).parts}
    files |= {"candidate.py": program.sources[0][1].encode()}
    if "problem" in data:
        files["problem.py"] = data.pop("problem").encode()
    data["raises"] = finding.result.symptom is Symptom.EXCEPTION
    torch.save(data | {"format": FORMAT, "folder": str(program.folder)}, saved := io.BytesIO())
    return files | {
        "witness.pt": saved.getvalue(),
        SCRIPT: read_text(Path(__file__).with_name("standalone.py")).encode(),
    }
