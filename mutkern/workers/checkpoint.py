"""Lets a job of many kernel runs continue in a new worker when one run makes its worker unusable.

For example, an illegal memory access destroys the CUDA context. The job then starts again from the top in
a new worker, and takes the results of the runs that it has already done from its checkpoint.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from mutkern.workers.pool import Step

Result = TypeVar("Result")


class _WorkerSpent(BaseException):
    """Unwinds a job whose worker can run no more kernels."""


@dataclass
class Checkpoint:
    """The results of a job's runs so far. `is_spent` says whether the current worker is unusable."""

    is_spent: Callable[[], bool]
    results: dict[Hashable, Any] = field(default_factory=dict)

    def get_or_run(self, key: Hashable, run: Callable[[], Result]) -> Result:
        if key not in self.results:
            if self.is_spent():
                raise _WorkerSpent
            self.results[key] = run()
        result: Result = self.results[key]
        return result

    def step(self, function: Callable[..., Any], *arguments: Any, fallback: Any = None) -> Any:
        """Returns a Step that calls `function(checkpoint, *arguments)`, in as many workers as it takes.

        The function must ask for the same keys each time that it starts again.
        """
        return Step(self._attempt, (function, arguments, fallback), fallback=fallback)

    def _attempt(self, function: Callable[..., Any], arguments: tuple[Any, ...], fallback: Any) -> Any:
        try:
            return function(self, *arguments)
        except _WorkerSpent:
            return self.step(function, *arguments, fallback=fallback)
