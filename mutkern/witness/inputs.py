"""Builds the tensors of a recipe, and keeps recent ones, since most are tried on many variants."""

from __future__ import annotations

import collections

import torch

from mutkern.corpus.problem import Problem
from mutkern.corpus.recipe import POISONS, Recipe

_MOST_KEPT_BYTES = 2**27


class Inputs:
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
