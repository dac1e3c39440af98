"""Runs a variant on one input with every instrument on, and measures it against the reference."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from typing import Any

import torch

from mutkern.corpus.domain import Tensor
from mutkern.corpus.loader import PROBLEM_FILE, LoadedProblem
from mutkern.corpus.recipe import POISONS, Recipe
from mutkern.device.arguments import storage_bytes
from mutkern.device.base import KernelCrash, KernelHang, Manner, Trace, cannot_judge
from mutkern.device.runner import Runner
from mutkern.errors import MutkernError, describe
from mutkern.witness import measure
from mutkern.witness.history import make_earlier_calls
from mutkern.witness.inputs import Inputs, copy_of
from mutkern.witness.measure import UNBOUNDED, Errors


@dataclass(frozen=True)
class Observation:
    symptom: str | None = None  # set if the run is wrong whatever the noise
    detail: str = ""
    errors: Errors = ()
    bits: str = ""  # a hash of the outputs
    outputs: tuple[torch.Tensor, ...] = ()
    trace: Trace = field(default_factory=Trace)

    @property
    def severity(self) -> float:
        return UNBOUNDED if self.symptom else min(max(self.errors), UNBOUNDED)


def as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def expected_outputs(
    loaded: LoadedProblem, recipe: Recipe, tensors: list[torch.Tensor], jitter: float = 0.0
) -> list[torch.Tensor] | None:
    """The reference in float64, after any `compare_by`, or None if it does not fit the outputs' types.

    `jitter` first moves each input element by up to that share of itself.
    """
    problem, path = loaded.problem, loaded.folder / PROBLEM_FILE
    inputs = _widened(tensors)
    if jitter:
        generator = torch.Generator().manual_seed(0)
        shifts = (2 * torch.rand(x.shape, generator=generator, dtype=torch.float64) - 1 for x in inputs)
        inputs = [
            x * (1 + jitter * s) if x.is_floating_point() else x for x, s in zip(inputs, shifts, strict=True)
        ]
    try:
        outputs = as_tuple(problem.reference(*(x.clone() for x in inputs)))
    except Exception as error:
        raise MutkernError(
            f"{describe(error, path)} (in the reference, with {describe_dims(recipe)})"
        ) from None
    if len(outputs) != len(problem.outputs) or not all(isinstance(x, torch.Tensor) for x in outputs):
        raise MutkernError(f"{path}: the reference must return the tensors {', '.join(problem.outputs)}")
    fits = True
    for (name, spec), output in zip(problem.outputs.items(), outputs, strict=True):
        if output.shape != (shape := spec.sizes(dict(recipe.dims))):
            raise MutkernError(f"{path}: the reference's {name} has shape {tuple(output.shape)}, not {shape}")
        if (spec.dtype.is_floating_point or spec.quantised) and output.dtype != torch.float64:
            raise MutkernError(
                f"{path}: the reference must compute in float64, but its {name} is {output.dtype}"
            )
        fits &= _fits(spec, output)
    if not fits:
        return None
    try:
        return [
            _comparable(
                spec, output.detach().to(spec.dtype) if spec.compare_by else output.detach(), inputs
            ).double()
            for spec, output in zip(problem.outputs.values(), outputs, strict=True)
        ]
    except Exception as error:
        raise MutkernError(
            f"{describe(error, path)} (in compare_by, on the reference's own output)"
        ) from None


def _fits(spec: Tensor, output: torch.Tensor) -> bool:
    if spec.dtype.is_floating_point:
        format = torch.finfo(spec.dtype)  # a cast would not tell: to 8 bits, it may saturate
        return bool((output.abs() / format.max <= 1 + format.eps / 4).all())
    whole = output.round() if spec.quantised else output
    return bool((whole.to(spec.dtype).double() == whole).all())


def _widened(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    return [(x.double() if x.is_floating_point() else x).contiguous().cpu() for x in inputs]


def _comparable(spec: Tensor, output: torch.Tensor, inputs: list[torch.Tensor]) -> torch.Tensor:
    return spec.compare_by(output, *inputs).double() if spec.compare_by else output


def _as_bytes(output: torch.Tensor) -> torch.Tensor:
    """A row for each element."""
    return output.reshape(-1, 1).view(torch.uint8)


def describe_dims(recipe: Recipe) -> str:
    return ", ".join(f"{name}={size}" for name, size in recipe.dims)


def observe(
    runner: Runner,
    source: Inputs,
    recipe: Recipe,
    expected: list[torch.Tensor],
    known: Observation | None = None,
    any_order: bool = False,
) -> Observation:
    """Outputs with the same bits as `known` are not measured again."""
    problem, before = source.problem, source.pristine(recipe)
    manner = Manner(True, recipe.schedule, recipe.seed, poison=POISONS[recipe.poison], any_order=any_order)
    inputs = [copy_of(x) for x in before]
    try:
        with runner.session():
            make_earlier_calls(runner, problem, recipe, inputs)
            result, trace = runner(inputs, manner)
    except (KernelCrash, KernelHang) as error:
        return Observation("crash" if isinstance(error, KernelCrash) else "hang", str(error))
    except Exception as error:
        if cannot_judge(error):
            raise
        return Observation(
            "exception", describe(error, runner.program.path).removeprefix(f"{runner.program.folder}/")
        )

    outputs = as_tuple(result)
    if len(outputs) != len(expected) or not all(isinstance(x, torch.Tensor) for x in outputs):
        return Observation("wrong-shape", f"it does not return the tensors {', '.join(problem.outputs)}")
    if any(type(output) is not torch.Tensor for output in outputs):
        return Observation(
            "wrong-type", "it returns a subclass of Tensor, which can run code when it is read"
        )
    outputs = tuple(output.detach().cpu().clone(memory_format=torch.contiguous_format) for output in outputs)
    for (name, spec), output in zip(problem.outputs.items(), outputs, strict=True):
        if output.shape != spec.sizes(dict(recipe.dims)) or output.dtype != spec.dtype:
            return Observation("wrong-shape", f"{name} is {output.dtype} of shape {tuple(output.shape)}")
    shown = () if any(spec.compare_by for spec in problem.outputs.values()) else outputs
    if trace.stray_write:
        return Observation("stray-write", "it writes outside its tensors", outputs=shown)
    for name, x, old in zip(problem.inputs, inputs, before, strict=True):
        if not torch.equal(storage_bytes(x), storage_bytes(old)):
            return Observation("changed-input", f"it writes to {name}", outputs=shown)

    bits = hashlib.sha256(b"".join(_as_bytes(output).numpy().tobytes() for output in outputs)).hexdigest()
    if known is not None and bits == known.bits:
        return Observation(None, "", known.errors, bits, outputs, trace)

    errors: list[float] = []
    compared = []
    for (name, spec), output, wanted in zip(problem.outputs.items(), outputs, expected, strict=True):
        if broken := int((~output.double().isfinite()).sum()):
            # Poison that was read and copied looks the same as poison that was never overwritten.
            untouched = int((_as_bytes(output) == manner.poison).all(dim=1).sum()) == broken
            symptom, state = (
                ("unwritten", "still hold poison") if untouched else ("non-finite", "are NaN or infinite")
            )
            return Observation(
                symptom, f"{broken} of {output.numel()} elements of {name} {state}", outputs=shown
            )
        try:
            compared.append(_comparable(spec, output, _widened(inputs) if spec.compare_by else []))
        except (ValueError, IndexError) as error:
            return Observation("invalid-output", f"{name} is not a valid answer: {error}")
        errors += measure.errors(spec, problem.precision, compared[-1], wanted)
    return Observation(None, "", tuple(errors), bits, tuple(compared), trace)
