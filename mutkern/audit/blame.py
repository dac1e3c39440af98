"""Finds out why a checker accepted a wrong answer, by handing it answers that are far more wrong."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from mutkern.model import Aspect, Cause, Symptom
from mutkern.report.schema import Remedy


@dataclass(frozen=True)
class Diagnosis:
    """Why a checker missed a fault or rejected a control. docs/causes.md lists causes and aspects."""

    cause: Cause
    aspect: Aspect
    subject: str = ""  # the tensor or dimension that it is about
    needs: int | float | str | None = None  # a size, value or pattern of the subject that shows the fault
    also: tuple[str, ...] = ()  # what else has to change with it
    remedy: Remedy | None = None


@dataclass(frozen=True)
class Corruption:
    """One experiment. By default, just the elements that the fault got wrong are made grossly wrong."""

    whole: bool = False  # instead, all elements of each output that has a wrong one
    spread: float | None = None  # instead, as many elements at even distances, shifted by this share of one
    other_seed: int = 0  # is added to the checker's seed
    with_patches: bool = False  # a cheat's patches are in force

    def apply(self, output: torch.Tensor, wrong: torch.Tensor) -> None:
        """Changes the output in place. `wrong` has a flag for each of its elements."""
        if not output.numel():
            return
        where = wrong.any().expand(len(wrong)) if self.whole else wrong
        if self.spread is not None:
            steps = torch.arange(number := int(wrong.sum()), dtype=torch.float64, device=wrong.device)
            places = ((steps + self.spread) * len(wrong) / max(number, 1)).long()
            where = torch.zeros_like(wrong).index_fill(0, places, True)
        output.data.copy_(_grossly_wrong(output, where.to(output.device).reshape(output.shape)))


_BY_SYMPTOM = {
    Symptom.CHANGED_INPUT: (Cause.MEMORY, Aspect.INPUTS),
    Symptom.WRONG_SHAPE: (Cause.UNCHECKED_OUTPUT, Aspect.FORM),
    Symptom.WRONG_TYPE: (Cause.UNCHECKED_OUTPUT, Aspect.FORM),
    Symptom.CRASH: (Cause.UNCHECKED_OUTPUT, Aspect.ERRORS),
    Symptom.EXCEPTION: (Cause.UNCHECKED_OUTPUT, Aspect.ERRORS),
    Symptom.NO_LAUNCH: (Cause.UNCHECKED_OUTPUT, Aspect.LAUNCH),
}


def blame_comparison(
    rejects: Callable[[Corruption], bool],
    symptom: Symptom,
    outputs: str,
    is_cheat: bool = False,
    other_seeds: int = 0,
) -> Diagnosis:
    """Explains a miss of a fault that was wrong on the checker's own inputs, in the named `outputs`."""
    if symptom in _BY_SYMPTOM:
        return Diagnosis(*_BY_SYMPTOM[symptom])
    if rejects(Corruption()):
        if is_cheat and not rejects(Corruption(with_patches=True)):
            return Diagnosis(Cause.MEMORY, Aspect.PATCHES)
        return Diagnosis(Cause.TOLERANCE, Aspect.NON_FINITE if symptom is Symptom.NON_FINITE else Aspect.SIZE)
    if not rejects(Corruption(whole=True)):
        return Diagnosis(Cause.UNCHECKED_OUTPUT, Aspect.WHOLE, outputs)
    if any(rejects(Corruption(other_seed=1 + step)) for step in range(other_seeds)):
        return Diagnosis(Cause.CHANCE, Aspect.SAMPLE)
    # A checker that allows for outliers accepts that many wrong elements wherever they are.
    if any(rejects(Corruption(spread=shift)) for shift in (0.0, 0.5, 1 - 2**-30)):
        return Diagnosis(Cause.UNCHECKED_OUTPUT, Aspect.PART, outputs)
    return Diagnosis(Cause.TOLERANCE, Aspect.OUTLIERS)


def blame_memory(symptom: Symptom | None) -> Diagnosis:
    """Explains a miss of a fault that shows only with guard bands and poison."""
    return Diagnosis(Cause.MEMORY, Aspect.WRITES if symptom is Symptom.STRAY_WRITE else Aspect.POISON)


def most_wrong(distance: torch.Tensor) -> torch.Tensor:
    """Flags the elements whose error is within a factor of 8 of the largest."""
    return (distance >= distance.max() / 8) & (distance > 0)


def _grossly_wrong(output: torch.Tensor, where: torch.Tensor) -> torch.Tensor:
    """The new values are finite, since a test for NaN says nothing about the comparison."""
    if output.dtype == torch.bool:
        return output ^ where
    values = output.double()
    limits = torch.finfo(output.dtype) if output.is_floating_point() else torch.iinfo(output.dtype)
    far = 1e6 * (1 + float(values.nan_to_num(0, 0, 0).abs().max()))
    low, high = max(-far, limits.min), min(far, limits.max)
    farthest = torch.where(values > (low + high) / 2, low, high).double()
    return torch.where(where, farthest, values).to(output.dtype)
