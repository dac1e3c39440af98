"""The inputs that a checker passed to a declared problem, in a form that workers can share."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from mutkern.audit.events import pickled
from mutkern.corpus.choices import Choices
from mutkern.corpus.problem import Problem, ragged_dims
from mutkern.corpus.recipe import Recipe
from mutkern.corpus.relations import legalised
from mutkern.corpus.sizes import evaluate, names_in
from mutkern.corpus.values import formulas_of
from mutkern.files import write_atomically

MOST_BYTES = 2**28  # of the inputs and outputs that are kept of one trial

# The inputs of the latest trial in this process, by key.
loaded_inputs: dict[str, list[torch.Tensor]] = {}


@dataclass(frozen=True)
class RecordedInput:
    """Stands for the input tensors of one call. Another worker can open it once it has been saved."""

    key: str
    dims: tuple[tuple[str, int], ...]
    folder: Path = field(compare=False, repr=False)
    choices: Choices = ()
    number: int = field(default=0, compare=False, repr=False)  # among the checker's distinct inputs, from 1
    parameters: str = ""

    @property
    def recipe(self) -> Recipe:
        """A recipe with this input's sizes, choices and parameters."""
        return Recipe(self.dims, choices=self.choices, parameters=self.parameters)

    def tensors(self) -> list[torch.Tensor]:
        if self.key not in loaded_inputs:
            if sum(x.nbytes for tensors in loaded_inputs.values() for x in tensors) > MOST_BYTES:
                loaded_inputs.clear()
            loaded_inputs[self.key] = pickle.loads((self.folder / self.key).read_bytes())
        return loaded_inputs[self.key]

    def save(self) -> None:
        if not (self.folder / self.key).exists():
            write_atomically(self.folder / self.key, pickled(self.tensors()))


def dims_of(problem: Problem, tensors: Sequence[torch.Tensor]) -> dict[str, int]:
    """Reads the dimensions from the shapes. One that only a formula shows gets the least size that fits."""
    specs = problem.inputs.values()
    pairs = list(zip(specs, tensors, strict=True))
    axes = {axis: size for spec, x in pairs for axis, size in zip(spec.axes, x.shape, strict=True)}
    dims = {name: axes[name] for name in problem.dims if name in axes}
    bounds = [(str(formula), x) for spec, x in pairs for formula in formulas_of(spec.values)[-1:]]
    for last_resort in (*[False] * len(problem.dims), True):
        if last_resort:  # a dimension that is in no shape is as large as the values that it bounds
            axes = {f: int(x.max()) for f, x in bounds if x.numel() and not dims.keys() >= set(names_in(f))}
        for formula, size in axes.items():
            if len(unknown := set(names_in(formula)) - dims.keys()) == 1:
                (name,) = unknown
                dims[name] = _solve(formula, name, size, dims, min(problem.dims[name].low, 1))
    # A dimension of an absent input may have any size, but must not seem to break a relation.
    guessed = ragged_dims(problem) | dims
    related = (
        dict(legalised(problem, Recipe(tuple(guessed.items())), *dims).dims) if guessed != dims else dims
    )
    return guessed | related if related.items() >= dims.items() else guessed


def _solve(formula: str, name: str, size: int, dims: dict[str, int], low: int) -> int:
    high = 2**40
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if evaluate(formula, dims | {name: middle}) >= size else (middle + 1, high)
    return low
