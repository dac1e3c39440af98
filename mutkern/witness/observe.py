"""Runs a variant on one input with every instrument on, and measures it against the reference."""

import collections
import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from mutkern.compile.kernel import CompileError
from mutkern.corpus import parameters
from mutkern.corpus.domain import Tensor
from mutkern.corpus.problem import Problem
from mutkern.corpus.program import Program
from mutkern.corpus.recipe import CONTINUED, POISONS, RECONFIGURED, Recipe
from mutkern.corpus.relations import legalised
from mutkern.device.arguments import copy_of, storage_bytes
from mutkern.device.base import UNLIMITED, KernelCrash, KernelHang, RunOptions, Trace, cannot_judge
from mutkern.device.runner import Runner, as_tuple
from mutkern.errors import describe
from mutkern.model import UNBOUNDED, Symptom
from mutkern.witness import measure, no_reference
from mutkern.witness.measure import Errors
from mutkern.witness.reference import comparable, widened

_MOST_KEPT_BYTES = 2**27


class Inputs:
    """Builds the tensors of a recipe, and keeps recent ones, since most are tried on many variants."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._kept: collections.OrderedDict[Recipe, list[torch.Tensor]] = collections.OrderedDict()
        self._bytes = 0

    def pristine(self, recipe: Recipe) -> list[torch.Tensor]:
        """Tensors that nobody may write to. Their gaps hold the recipe's poison."""
        if recipe in self._kept:
            self._kept.move_to_end(recipe)
            return self._kept[recipe]
        tensors = self._kept[recipe] = recipe.build(self.problem, gaps=POISONS[recipe.poison])
        self._bytes += _size(tensors)
        while self._bytes > _MOST_KEPT_BYTES:
            self._bytes -= _size(self._kept.popitem(last=False)[1])
        return tensors


def _size(tensors: list[torch.Tensor]) -> int:
    return sum(tensor.untyped_storage().nbytes() + 1024 for tensor in tensors)


@dataclass(frozen=True)
class Observation:
    """The outputs of one call, and how far they are from the reference."""

    symptom: Symptom | None = None  # set if the run is wrong whatever the noise
    detail: str = ""
    errors: Errors = ()
    bits: str = ""  # a hash of the outputs
    outputs: tuple[torch.Tensor, ...] = ()
    trace: Trace = field(default_factory=Trace)
    cannot_compile: bool = False

    @property
    def severity(self) -> float:
        return UNBOUNDED if self.symptom else min(max(self.errors), UNBOUNDED)


def observe(
    runner: Runner,
    source: Inputs,
    recipe: Recipe,
    expected: list[torch.Tensor],
    known: Observation | None = None,
    any_order: bool = False,
    step_limit: int = UNLIMITED,
) -> Observation:
    """Runs one call and measures it. Outputs with the same bits as `known` are not measured again."""
    form, before = source.problem.form(recipe.choices), source.pristine(recipe)
    poison = POISONS[recipe.poison]
    run_options = RunOptions(recipe.sanitize, recipe.schedule, recipe.seed, step_limit, poison, any_order)
    inputs = [copy_of(x) for x in before]
    try:
        with runner.session(), parameters.using(recipe.parameters):
            _make_earlier_calls(runner, source.problem, recipe, inputs)
            result, trace = runner(inputs, run_options, form)
    except BaseException as error:
        return failure_of(error, runner.program)

    new, old = (dict(zip(form.inputs, tensors, strict=True)) for tensors in (inputs, before))
    changed = changed_inputs(new, old, form.updated)
    answer = check_form(form, recipe, copy_outputs(form.outputs_of(inputs, result)), trace, changed)
    return assess(form, answer, before, expected, known, poison)


class Misbehaved(Exception):
    """A runner has seen a symptom that is not in the outputs."""

    def __init__(self, symptom: Symptom, detail: str) -> None:
        super().__init__(detail)
        self.symptom = symptom


def failure_of(error: BaseException, program: Program) -> Observation:
    """Describes a call that raised. An error that says nothing about the program is raised again."""
    if isinstance(error, KernelCrash | KernelHang):
        return Observation(Symptom.CRASH if isinstance(error, KernelCrash) else Symptom.HANG, str(error))
    if isinstance(error, Misbehaved):
        return Observation(error.symptom, str(error))
    if not isinstance(error, Exception) or cannot_judge(error):
        raise error
    folder = program.folder.parent if program.is_solution else program.folder
    detail = describe(error, folder / program.title).removeprefix(f"{folder}/")
    return Observation(Symptom.EXCEPTION, detail, cannot_compile=isinstance(error, CompileError))


def changed_inputs(
    after: Mapping[str, torch.Tensor], before: Mapping[str, torch.Tensor], updated: Collection[str]
) -> list[str]:
    """Names the inputs whose memory has changed, other than in the elements of those that are `updated`."""
    changed = []
    for name, old in before.items():
        memory, allowed = storage_bytes(after[name]), storage_bytes(old)
        # Several inputs may be views of one tensor, as a key cache and a value cache often are.
        for x in (after[other] for other in updated if other in after):
            if x.numel() and x.untyped_storage().data_ptr() == memory.data_ptr():
                allowed = allowed.clone()
                allowed.view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset()).copy_(x)
        if not torch.equal(memory.to(allowed.device), allowed):
            changed.append(name)
    return changed


def copy_outputs(result: Any) -> tuple[torch.Tensor, ...] | Symptom:
    """Copies what a call returned to the CPU, or says why it cannot be read."""
    outputs = as_tuple(result)
    if not all(isinstance(y, torch.Tensor) for y in outputs):
        return Symptom.WRONG_SHAPE
    if any(type(y) is not torch.Tensor for y in outputs):
        return Symptom.WRONG_TYPE
    return tuple(y.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for y in outputs)


def check_form(
    problem: Problem,
    recipe: Recipe,
    outputs: tuple[torch.Tensor, ...] | Symptom,
    trace: Trace,
    changed: Sequence[str],
) -> Observation:
    """Looks for symptoms that show without the reference. `changed` names the inputs that were written."""
    problem = problem.form(recipe.choices)
    if outputs is Symptom.WRONG_TYPE:
        return Observation(outputs, "it returns a subclass of Tensor, which can run code when it is read")
    if isinstance(outputs, Symptom) or len(outputs) != len(problem.outputs):
        return Observation(Symptom.WRONG_SHAPE, f"it does not return {', '.join(problem.outputs)} as tensors")
    for (name, spec), output in zip(problem.outputs.items(), outputs, strict=True):
        if output.shape != spec.sizes(dict(recipe.dims)) or output.dtype != spec.dtype:
            detail = f"{name} is {output.dtype} of shape {tuple(output.shape)}"
            return Observation(Symptom.WRONG_SHAPE, detail)
    if trace.stray_write:
        return Observation(Symptom.STRAY_WRITE, "it writes outside its tensors", outputs=outputs)
    if changed:
        where = "between the elements of" if changed[0] in problem.updated else "to"
        return Observation(Symptom.CHANGED_INPUT, f"it writes {where} {changed[0]}", outputs=outputs)
    return Observation(outputs=outputs, trace=trace)


def assess(
    problem: Problem,
    answer: Observation,
    inputs: list[torch.Tensor],
    expected: list[torch.Tensor],
    known: Observation | None = None,
    poison: int = 0,
) -> Observation:
    """Adds the errors to what `check_form` gave. `problem` is a form. The outputs become those compared."""
    is_mapped = any(spec.compare_by for spec in problem.outputs.values())
    failed = replace(answer, outputs=()) if is_mapped else answer
    if answer.symptom:
        return failed
    bits = hashlib.sha256(b"".join(_as_bytes(y).numpy().tobytes() for y in answer.outputs)).hexdigest()
    if known is not None and bits == known.bits:
        return replace(answer, errors=known.errors, bits=bits)

    errors_of = no_reference.errors if no_reference.is_lacking(problem) else measure.errors
    errors: list[float] = []
    compared = []
    for (name, spec), output, wanted in zip(problem.outputs.items(), answer.outputs, expected, strict=True):
        if broken := int(not_finite(spec, output, wanted).sum()):
            # Poison that was read and copied looks the same as poison that was never overwritten.
            untouched = int((_as_bytes(output) == poison).all(dim=1).sum()) == broken
            symptom = Symptom.UNWRITTEN if untouched else Symptom.NON_FINITE
            state = "still hold poison" if untouched else "are NaN or infinite"
            detail = f"{broken} of {output.numel()} elements of {name} {state}"
            return replace(failed, symptom=symptom, detail=detail)
        try:
            compared.append(comparable(spec, output, widened(inputs) if spec.compare_by else []))
        except (ValueError, IndexError) as error:
            return Observation(Symptom.INVALID_OUTPUT, f"{name} is not a valid answer: {error}")
        if not wanted.isfinite().all() and measure.wrongly_non_finite(compared[-1], wanted).any():
            detail = f"{name} lacks an infinity or NaN that the reference has"
            return replace(failed, symptom=Symptom.INVALID_OUTPUT, detail=detail)
        errors += errors_of(spec, problem.precision, compared[-1], wanted)
    return replace(answer, errors=tuple(errors), bits=bits, outputs=tuple(compared))


def not_finite(spec: Tensor, output: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """Flags the elements of an output that are NaN or infinite, and should not be."""
    broken = ~output.double().isfinite()
    if not broken.any():
        return broken
    if spec.compare_by:  # then `wanted` says nothing about single elements
        return broken & (not spec.non_finite)
    return broken & measure.wrongly_non_finite(output, wanted)


def _as_bytes(output: torch.Tensor) -> torch.Tensor:
    """Returns a row of bytes for each element."""
    return output.reshape(-1, 1).view(torch.uint8)


def _make_earlier_calls(runner: Runner, problem: Problem, recipe: Recipe, inputs: list[torch.Tensor]) -> None:
    """Makes the calls that a witness has before the judged one.

    Afterwards `inputs` are as they were, except for the state that a continued sequence hands on.
    """
    form = problem.form(recipe.choices)
    state = form.updated if recipe.history == CONTINUED else []
    reused = [
        (i, name) for i, name in enumerate(form.inputs) if name in state or recipe.history == "refilled"
    ]
    values = {i: inputs[i].clone() for i, name in reused if name not in state}
    for call in range(recipe.earlier_calls):
        earlier = recipe.earlier(call)
        if recipe.history == "resized":
            earlier = earlier.with_dims({name: dim.nearest(1) for name, dim in problem.dims.items()})
        elif recipe.history == RECONFIGURED:
            others = [choices for choices in problem.combinations if choices != form.chosen] or [form.chosen]
            earlier = replace(earlier, choices=others[call % len(others)])
        if not (earlier := legalised(problem, earlier)).is_legal(problem) and recipe.is_legal(problem):
            continue
        arguments = earlier.build(problem)
        for i, name in reused:
            arguments[i] = inputs[i] if call and name in state else inputs[i].copy_(arguments[i])
        runner(arguments, RunOptions(), problem.form(earlier.choices))
    for i, own in values.items():
        inputs[i].copy_(own)
