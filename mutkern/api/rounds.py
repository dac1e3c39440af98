"""Chooses how far a sample grows in each round of an audit that has a time limit."""

import time

_LEAST_FOR_WORKER = 8  # mutants in a round
# A round that is not finished in time adds nothing, so it gets only a part of the time that is left.
_SHARE_OF_TIME_LEFT, _MOST_GROWTH = 0.7, 2.0


class Rounds:
    """`done` is the size of a sample that an earlier run has finished, and that costs almost nothing."""

    def __init__(self, total: int, workers: int, deadline: float, done: int = 0) -> None:
        self._total, self._least, self._deadline = total, _LEAST_FOR_WORKER * workers, deadline
        self._started, self._step = time.monotonic(), 0 if done else self._least
        self.size = min(done or self._least, total)

    def advance(self) -> None:
        """Call it as a round ends. The next is sized by the speed of that one."""
        now = time.monotonic()
        fitting = self._step * _SHARE_OF_TIME_LEFT * (self._deadline - now) / max(now - self._started, 1e-3)
        self._step = max(
            int(min(fitting, _MOST_GROWTH * self._step)), self._least // 2 if self._step else self._least
        )
        self._started, self.size = now, min(self.size + self._step, self._total)
