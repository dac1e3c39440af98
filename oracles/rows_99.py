"""A quota by rows: on three normal random inputs, 99% of each output's rows must be within 1e-2 throughout.

Source: none in particular. It is the quota of sol_execbench.py, counted in vectors along the last axis. A
row that holds a NaN is one more wrong row. The round shape grows towards 128 rows, so that one may be wrong.
"""

import math

import torch
from _inputs import NORMAL
from _shapes import Sizes, related, round_sizes
from _trial import Kernel, Trial, in_each_form

from mutkern import Problem

TRIALS, ROWS = 3, 128


def agrees(candidate: torch.Tensor, reference: torch.Tensor) -> bool:
    """Whether 99% of the rows are close. In a 1-D output, each element counts as a row."""
    if candidate.shape != reference.shape:
        return False
    close = torch.isclose(candidate.float(), reference.float(), rtol=1e-2, atol=1e-2)
    rows = close.all(dim=-1) if close.ndim > 1 else close
    return 100 * int(rows.sum()) >= 99 * rows.numel()


def many_rows(problem: Problem) -> Sizes:
    """Doubles whichever dimensions add rows to the first output, within eight times `max_work`."""
    first, sizes = next(iter(problem.outputs.values())), round_sizes(problem)

    def rows(sizes: Sizes) -> int:
        shape = first.sizes(sizes)
        return math.prod(shape[:-1] or shape)

    for name, dim in problem.dims.items():
        while rows(sizes) < ROWS:
            grown = related(problem, sizes | {name: dim.nearest(2 * sizes[name])})
            if rows(grown) <= rows(sizes) or math.prod(grown.values()) > 8 * problem.max_work:
                break
            sizes = grown
    return sizes


@in_each_form
def check(kernel: Kernel, problem: Problem) -> None:
    torch.manual_seed(0)
    for _ in range(TRIALS):
        trial = Trial.drawn(problem, lambda: NORMAL.draw(problem, many_rows(problem)))
        trial.judge(kernel(*trial.inputs), agrees)
