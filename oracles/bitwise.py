"""A regression test: on normal random inputs of a round and an odd shape, no output bit may change.

Source: none in particular. It compares with the implementation that the variant was made from, so it
rejects a correct kernel that sums in another order or breaks a tie differently.
"""

import torch
from _inputs import NORMAL
from _shapes import odd_sizes, round_sizes
from _trial import Kernel, as_tuple, clones, require

from mutkern import Problem
from mutkern.testing import each_form


def agrees(candidate: torch.Tensor, reference: torch.Tensor) -> bool:
    """Compares the bits, so 0.0 differs from -0.0 and a NaN equals itself."""
    if (candidate.shape, candidate.dtype) != (reference.shape, reference.dtype):
        return False
    a, b = (x.flatten().clone(memory_format=torch.contiguous_format) for x in (candidate, reference))
    return not (a.view(torch.uint8) != b.view(torch.uint8)).any()


def check(kernel: Kernel, problem: Problem, original: Kernel) -> None:
    for (variant, form), (unchanged, _) in zip(
        each_form(kernel, problem), each_form(original, problem), strict=True
    ):
        check_form(variant, form, unchanged)


def check_form(kernel: Kernel, problem: Problem, original: Kernel) -> None:
    torch.manual_seed(0)
    for sizes in (round_sizes(problem), odd_sizes(problem)):
        inputs = NORMAL.draw(problem, sizes)
        expected, outputs = as_tuple(original(*clones(inputs))), as_tuple(kernel(*clones(inputs)))
        require(len(outputs) == len(expected), f"it must return {', '.join(problem.outputs)}")
        for name, output, wanted in zip(problem.outputs, outputs, expected, strict=True):
            require(agrees(output, wanted), f"{name} differs from the original's")
