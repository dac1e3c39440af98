"""GPU MODE's leaderboards: one normal random input per test case, then ranked calls that are also checked.

Source: gpu-mode/reference-kernels at f83cb92, problems/pmpp_v2/eval.py and utils.py.

Departures: each task there chooses its inputs and tolerances. This takes normal inputs and the commonest
explicit choice, 1e-3, or for outputs coarser than float16 the 1e-2 of problems/amd_202602/mxfp4-mm. Sizes
are round, with neighbours of a round size only for a problem of one dimension, as in its prefix sum. There
are 20 ranked calls at a small shape, where the leaderboard makes 3 to 100 at each large one.
"""

import contextlib
import functools

import torch
from _inputs import NORMAL
from _shapes import Sizes, nearest_legal, round_sizes
from _trial import Kernel, NoAnswer, Trial, clones, in_each_form

from mutkern import Problem

SEED, SEED_STEP, RANKED_CALLS = 4242, 13, 20


def agrees(candidate: torch.Tensor, reference: torch.Tensor, tolerance: float = 1e-3) -> bool:
    """Ignores the dtype, and accepts NaN and infinities where the reference has the same."""
    if candidate.shape != reference.shape:
        return False
    if reference.dtype == torch.bool:  # which cannot be subtracted
        candidate, reference = candidate.float(), reference.float()
    if any(
        (kind(candidate) != kind(reference)).any() for kind in (torch.isnan, torch.isposinf, torch.isneginf)
    ):
        return False
    return not ((candidate - reference).abs() > tolerance + tolerance * reference.abs()).any()


def cases(problem: Problem) -> list[Sizes]:
    small, large = round_sizes(problem, tiles=1), round_sizes(problem)
    steps = (-1, 1) if len(problem.dims) == 1 else ()
    beside = [nearest_legal(problem, {name: size + step for name, size in large.items()}) for step in steps]
    return [small, large, *beside, *[small] * RANKED_CALLS]


@in_each_form
def check(kernel: Kernel, problem: Problem) -> None:
    floats = [spec.dtype for spec in problem.outputs.values() if spec.dtype.is_floating_point]
    coarse = any(torch.finfo(dtype).eps > 1e-3 for dtype in floats)
    compare = functools.partial(agrees, tolerance=1e-2 if coarse else 1e-3)
    for number, sizes in enumerate(cases(problem)):
        torch.manual_seed(SEED + SEED_STEP * number)
        inputs = NORMAL.draw(problem, sizes)
        result = kernel(*clones(inputs))
        with contextlib.suppress(NoAnswer):
            Trial(problem, inputs).judge(result, compare)
