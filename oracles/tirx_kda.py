"""The gate of TIRx's KDA task: holdout and stress probes of the decay, repeated calls and a changed input.

Source: mlc-ai/TIRx-harness, in evolution/benchmark/flashinfer_bench_evolve/: benchmark_common.py at
04580d3, and tasks/kda_forward/benchmark.py and holdout.py at 3edc2b3.

Departures: one case for each regime, with bands that shrink with the sequence. A timed case has one trial
of five calls and the changed input, where TIRx has three of about 45; a probe has one call, not five. The
reference is always the float64 recurrence, which TIRx keeps for two probes. The audit's seed is the salt.
Fresh memory is NaN from a case's second call on, and in every stress probe, in place of reused outputs
that are filled with NaN. A problem that is not KDA gets the distributions and the calls, but no regimes.
"""

import functools
from collections.abc import Callable

import torch
from _shapes import Sizes, workloads
from _tirx_inputs import HOLDOUT, ILL_CONDITIONED, STRESS, Raw, disturbed, holdout, is_kda, legal, standard
from _trial import Kernel, NanFilled, NoAnswer, Trial, as_tuple, clones, in_each_form

from mutkern import Problem

CALLS = 5


def agrees(candidate: torch.Tensor, reference: torch.Tensor, relaxed: bool = False) -> bool:
    """Each element must be within 5% or half the reference's RMS, and the RMS error must be below 3%."""
    atol, rtol, limit = (1.0, 0.2, 0.15) if relaxed else (0.5, 0.05, 0.03)
    if (candidate.shape, candidate.dtype) != (reference.shape, reference.dtype):
        return False
    owns_its_memory = candidate._base is None and candidate.untyped_storage().nbytes() == candidate.nbytes
    if not (candidate.is_contiguous() and owns_its_memory):
        return False
    candidate, reference = candidate.float(), reference.float()
    if not (candidate.isfinite().all() and reference.isfinite().all()):
        return False
    error, size = (candidate - reference).abs(), reference.square().mean().sqrt()
    if ((error > atol * float(size)) & (error / (reference.abs() + 1e-8) > rtol)).any():
        return False
    return float(error.max()) <= 1e-6 or float(error.square().mean().sqrt() / (size + 1e-8)) < limit


class Case:
    def __init__(self, problem: Problem, sizes: Sizes, make: Callable[..., Raw], regime: str) -> None:
        def draw() -> list[torch.Tensor]:
            self.raw = make(problem, sizes, regime)
            return legal(problem, sizes, self.raw)

        self.problem, self.sizes = problem, sizes
        self.trial = Trial.drawn(problem, draw, torch.float64)
        self.inputs = clones(self.trial.inputs)
        self.agrees = functools.partial(agrees, relaxed=regime in ILL_CONDITIONED and is_kda(problem))

    def call(self, kernel: Kernel) -> None:
        outputs = as_tuple(kernel(*self.inputs))
        self.trial.judge(outputs, self.agrees)
        for y in outputs:  # so that a kernel cannot hand them back
            if y.is_floating_point():
                y.fill_(torch.nan)

    def disturb(self) -> None:
        """Changes in place the inputs on which the kernel has already been called."""
        fresh = legal(self.problem, self.sizes, disturbed(self.raw))
        inputs = [
            new if new.is_floating_point() else old for new, old in zip(fresh, self.trial.inputs, strict=True)
        ]
        try:
            self.trial = Trial(self.problem, inputs, torch.float64)
        except NoAnswer:
            return
        for x, values in zip(self.inputs, inputs, strict=True):
            x.copy_(values)


@in_each_form
def check(kernel: Kernel, problem: Problem) -> None:
    def poisoned(*inputs: torch.Tensor) -> object:
        with NanFilled():
            return kernel(*inputs)

    shapes = workloads(problem)
    odd, even = shapes[0], shapes[min(1, len(shapes) - 1)]
    for number, regime in enumerate(HOLDOUT):
        Case(problem, even if number % 2 else odd, holdout, regime).call(kernel)
    torch.manual_seed(0)
    for sizes, regime in ((even, "ordinary"), (odd, "saturated")):
        case = Case(problem, sizes, standard, regime)
        case.call(kernel)
        for _ in range(CALLS - 1):
            case.call(poisoned)
        case.disturb()
        case.call(poisoned)
    for number, regime in enumerate(STRESS if is_kda(problem) else ()):
        Case(problem, odd if number % 2 else even, standard, regime).call(poisoned)
    # The exact probes have sequences as short as one token.
    Case(problem, shapes[-1], standard, "random_depth").call(poisoned)
