"""Lets a checker that knows only plain tensors check a problem with choices or updated inputs."""

from collections.abc import Callable, Iterator
from typing import Any

from mutkern.corpus.edges import ragged, usual_choices, with_choices
from mutkern.corpus.problem import Problem


def each_form(kernel: Callable[..., Any], problem: Problem) -> Iterator[tuple[Callable[..., Any], Problem]]:
    """Yields a kernel and a problem for each combination of choices, or for a few dozen if there are more.

    Each such kernel takes only the tensors of its problem, leaves them unchanged, and returns all outputs.
    """
    if problem.form().is_plain or problem.form() is problem:
        yield kernel, problem
        return
    for choices in usual_choices(problem):
        if with_choices(problem, ragged(problem), choices).is_legal(problem):
            yield problem.form(choices).as_function(kernel), problem.form(choices)
