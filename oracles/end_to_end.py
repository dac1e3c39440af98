"""A test of the layer, not of the kernel: it sees only the first output, after an RMS normalisation.

Source: none for the whole. The normalisation is the one that follows KDA in
fla-org/flash-linear-attention at bc3b101, fla/layers/kda.py, and the limit is that of fla.py.

Departures: the normalisation has no weight and no gate, and no projection follows it.
"""

import torch
from _fla import within_limit
from _inputs import NORMAL
from _shapes import round_sizes
from _trial import Kernel, Trial, in_each_form

from mutkern import Problem

TRIALS, EPSILON = 3, 1e-5


def normalised(x: torch.Tensor) -> torch.Tensor:
    x = x.float()
    return x * (x.square().mean(dim=-1, keepdim=True) + EPSILON).rsqrt()


def agrees(candidate: torch.Tensor, reference: torch.Tensor) -> bool:
    """Compares after normalisation, so it cannot see a positive factor on a row."""
    return candidate.shape == reference.shape and within_limit(normalised(candidate), normalised(reference))


@in_each_form
def check(kernel: Kernel, problem: Problem) -> None:
    torch.manual_seed(0)
    for _ in range(TRIALS):
        trial = Trial.drawn(problem, lambda: NORMAL.draw(problem, round_sizes(problem)))
        trial.judge(kernel(*trial.inputs), agrees, first_only=True)
