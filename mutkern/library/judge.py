"""Decides whether a variant is wrong on the tests' own calls, with the original as the reference."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping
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
    def __init__(self, original: Iterable[Difference], controls: Mapping[Mutant, list[Difference]]) -> None:
        # One control that is far off may be wrong for this library. Where the original does not repeat
        # itself, or two rules' controls are far off, it is the output that cannot tell right from wrong.
        rules = collections.defaultdict(set)
        for control, found in controls.items():
            for difference in found:
                if not difference.is_believable:
                    rules[difference.key].add(control.rule)
        self._unstable = {key for key, own in rules.items() if len(own) > 1}
        self._worst = collections.defaultdict[object, float](float)
        for difference in original:
            if not difference.is_believable:
                self._unstable.add(difference.key)
            self._add(difference)
        for found in controls.values():
            for difference in found:
                self._add(difference)

    def _add(self, difference: Difference) -> None:
        if difference.is_believable:
            self._worst[difference.kind] = max(self._worst[difference.kind], difference.error)

    def wrong(self, found: Iterable[Difference]) -> list[Difference]:
        """The worst first."""
        stable = (difference for difference in found if difference.key not in self._unstable)
        wrong = [d for d in stable if d.symptom or d.error > MARGIN * max(d.floor, self._worst[d.kind])]
        return sorted(wrong, key=lambda d: (-d.error, d.test, d.key))
