"""Decides whether a variant is wrong on the tests' own calls, with the original as the reference."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from mutkern.library.journal import Notes
from mutkern.mutate.mutants import Mutant
from mutkern.witness.judge import MARGIN, MAX_NOISE, MAX_SPREAD


@dataclass(frozen=True)
class Difference:
    """Between one output of one call and the original's."""

    test: str
    key: str
    function: str
    output: str
    dtype: str
    symptom: str | None  # set if it is wrong whatever the noise
    error: float
    floor: float

    @property
    def kind(self) -> tuple[str, str, str]:
        """Calls of one kind share their noise."""
        return self.function, self.output, self.dtype

    @property
    def is_believable(self) -> bool:
        """As the difference between two correct kernels."""
        return not self.symptom and self.error <= min(MAX_NOISE, MAX_SPREAD * self.floor)


def differences(notes: Notes) -> list[Difference]:
    return [Difference(test, *found) for test, own in notes.by_scope("difference").items() for found in own]


class Noise:
    """The controls are run only once a difference is large enough to need them."""

    def __init__(
        self, original: list[Difference], controls: Callable[[], Mapping[Mutant, list[Difference]]]
    ) -> None:
        self._original, self._controls = original, functools.cache(controls)

    def wrong(self, found: Iterable[Difference]) -> list[Difference]:
        """The worst first."""
        large = (d for d in found if d.error > MARGIN * d.floor and d.key not in self._unstable)
        wrong = [d for d in large if d.symptom or d.error > MARGIN * self._worst.get(d.kind, 0)]
        return sorted(wrong, key=lambda d: (-d.error, d.test, d.key))

    @functools.cached_property
    def _unstable(self) -> set[str]:
        """One control that is far off may be wrong for this library. Where the original does not repeat
        itself, or two rules' controls are far off, it is the output that cannot tell right from wrong."""
        rules = collections.defaultdict(set)
        for control, found in self._controls().items():
            for difference in found:
                if not difference.is_believable:
                    rules[difference.key].add(control.rule)
        unrepeatable = {difference.key for difference in self._original if not difference.is_believable}
        return unrepeatable | {key for key, own in rules.items() if len(own) > 1}

    @functools.cached_property
    def _worst(self) -> dict[object, float]:
        every = itertools.chain(self._original, *self._controls().values())
        return {d.kind: d.error for d in sorted(every, key=lambda d: d.error) if d.is_believable}
