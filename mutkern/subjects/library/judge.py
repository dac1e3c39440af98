"""Decides whether a variant is wrong on the tests' own calls, with the original as the reference."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

from mutkern.audit.trials import Difference
from mutkern.model import Symptom
from mutkern.mutate.mutants import Mutant
from mutkern.witness.judge import MARGIN, MAX_NOISE, MAX_SPREAD, Judgement
from mutkern.witness.measure import Errors, ratio_to, worst_of


class CallJudge:
    """Takes the noise from a second run of the original and from the calibrating controls.

    The controls are run only once a difference is large enough to need them.
    """

    def __init__(
        self, original: Sequence[Difference], controls: Callable[[], Mapping[Mutant, Sequence[Difference]]]
    ) -> None:
        self._original, self._controls = original, functools.cache(controls)

    def wrong(self, found: Iterable[Difference]) -> list[Difference]:
        """Picks the differences that prove a variant wrong. The worst comes first."""
        large = (d for d in found if _exceeds(d, d.floors) and not self._is_unstable(d))
        wrong = [d for d in large if _exceeds(d, self._noise.get(_kind(d), d.floors))]
        return sorted(wrong, key=lambda d: (-d.severity, d.test, d.call, d.output))

    def _is_unstable(self, difference: Difference) -> bool:
        return _kind(difference) in self._ambiguous or (difference.call, difference.output) in self._unstable

    @functools.cached_property
    def _ambiguous(self) -> set[object]:
        """The kinds of integer output that have several right answers, as the original has shown.

        A call in which it did repeat itself may have done so by chance.
        """
        return {_kind(d) for d in self._original if "int" in d.dtype and not may_be_noise(d)}

    @functools.cached_property
    def _unstable(self) -> set[tuple[str, str]]:
        """The outputs that cannot tell right from wrong.

        One control that is far off may be wrong for this library. But where the original does not repeat
        itself, or the controls of two rules are far off, the output is to blame.
        """
        rules = collections.defaultdict(set)
        for control, found in self._controls().items():
            for difference in itertools.filterfalse(may_be_noise, found):
                rules[difference.call, difference.output].add(control.rule)
        unrepeatable = {(d.call, d.output) for d in self._original if not may_be_noise(d)}
        return unrepeatable | {place for place, names in rules.items() if len(names) > 1}

    @functools.cached_property
    def _noise(self) -> dict[object, Errors]:
        noise: dict[object, Errors] = {}
        for d in filter(may_be_noise, itertools.chain(self._original, *self._controls().values())):
            noise[_kind(d)] = worst_of([d.errors, noise.get(_kind(d), (1e-300,) * len(d.errors))])
        return noise


def may_be_noise(difference: Difference) -> bool:
    """Tells whether two correct kernels could differ by this much."""
    if difference.severity > MAX_NOISE:
        return False
    return difference.near_low_precision or ratio_to(difference.errors, difference.floors) <= MAX_SPREAD


def judgement_of(difference: Difference) -> Judgement:
    what = f"{difference.output} of {difference.function}" if difference.output else difference.function
    how = difference.symptom or f"off by {difference.severity:.1e} of its size"
    detail = f"{what}: {how}, in {difference.test or 'an import'}"
    return Judgement(difference.symptom or Symptom.WRONG_VALUES, detail, difference.severity)


def _exceeds(difference: Difference, noise: Errors) -> bool:
    return bool(difference.symptom) or ratio_to(difference.errors, noise) > MARGIN


def _kind(difference: Difference) -> object:
    """Calls of one kind share their noise."""
    return difference.function, difference.output, difference.dtype
