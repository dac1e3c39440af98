"""The calls that come before the judged one, for a witness that is a sequence."""

from __future__ import annotations

from dataclasses import replace

import torch

from mutkern.corpus.problem import Problem
from mutkern.corpus.recipe import Recipe
from mutkern.device.base import RunOptions
from mutkern.device.runner import Runner


def make_earlier_calls(runner: Runner, problem: Problem, recipe: Recipe, inputs: list[torch.Tensor]) -> None:
    """Afterwards `inputs` hold their own values again."""
    values = [x.clone() for x in inputs] if recipe.history == "refilled" else []
    for call in range(recipe.earlier_calls):
        earlier = replace(recipe.last_call, seed=recipe.seed + 1 + call)
        if recipe.history == "resized":
            earlier = earlier.with_dims({name: dim.low for name, dim in problem.dims.items()})
        arguments = earlier.build(problem)
        if recipe.history == "refilled":
            arguments = [x.copy_(other) for x, other in zip(inputs, arguments, strict=True)]
        runner(arguments, RunOptions())
    for x, own in zip(inputs, values, strict=False):
        x.copy_(own)
