"""mutkern's own protocol: hard legal inputs in guarded memory, against float64.

It is built from `mutkern.testing` alone, and knows nothing of the corpus's kernels or faults. Its inputs
are of the kinds that the witness search tries, so its detection rate here is optimistic.
"""

from collections.abc import Callable
from typing import Any

from mutkern import Problem, with_schedule
from mutkern.testing import assert_accurate, guarded, hard_inputs


def check(kernel: Callable[..., Any], problem: Problem) -> None:
    watched = guarded(kernel, problem)
    for inputs in hard_inputs(problem):
        assert_accurate(problem, inputs, watched(*inputs))
    for seed, schedule in enumerate(("forward", "reverse", "shuffled"), 1):
        inputs = next(hard_inputs(problem, seed=seed))
        assert_accurate(problem, inputs, guarded(with_schedule(kernel, schedule), problem)(*inputs))
