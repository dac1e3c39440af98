"""Decides which variations the survivors will meet. That depends on the tests alone, and on no mutant."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from mutkern.model import ChangeKind, Discard
from mutkern.subjects.library.variations.limits import Limits
from mutkern.subjects.library.variations.model import GUARD_BANDS, Case, Change, Variation
from mutkern.subjects.library.variations.proposals import Hints, Proposal, Proposer
from mutkern.subjects.library.variations.runs import ROOM, VariationRuns
from mutkern.subjects.library.variations.starting_cases import Family

# How much later the variations of a second test function come, and of one that has no reference.
_NEXT_FUNCTION, _NO_REFERENCE = 1, 4
_LOW_PRECISION_EPSILON = 1e-4
_SLACKS, _LOOSEST = (100.0, 10.0), 1e-3


class Candidates:
    """Each variation is one change on top of the groundwork: ragged sizes and random weights."""

    def __init__(self, families: Sequence[Family], runs: VariationRuns, limits: Limits, budget: int) -> None:
        self._runs, self._limits, hints = runs, limits, Hints.of(runs.maker.baseline.trial.original)
        self._proposers = {c: Proposer(c, family.cases, hints) for family in families for c in family.starts}
        self.plain = runs.passing(Variation(case) for case in self._proposers)
        self._proposers = {plain.case: self._proposers[plain.case] for plain in self.plain}
        self.bases = self._groundwork()
        ranked = sorted(self._ranked(families), key=lambda pair: pair[0])
        chosen = [*dict.fromkeys(variation for _, variation in ranked)][:budget]
        runs.passing(chosen)
        chosen = [self._or_unchecked(self._with_slack(variation)) for variation in chosen]
        self.chosen = chosen
        # Each size needs its own compilation, and guard bands need many lines in a patch. Both come late.
        chosen.sort(key=lambda v: (v.is_guarded, v not in self.bases.values() and _is_about_size(v)))
        self.clean = runs.in_bounds([*chosen, *self.plain])

    def _legal(self, base: Variation, changes: Iterable[Change]) -> Variation | None:
        legal = [self._limits.applied(base, change) for change in changes]
        return base.plus(*filter(None, legal)) if legal[-1] else None

    def _groundwork(self) -> dict[Case, Variation]:
        """Tries each change alone, and then as many together as the unchanged code passes."""
        groups = {
            case: [
                [v for c in group if (v := self._legal(Variation(case), [c]))] for group in own.groundwork()
            ]
            for case, own in self._proposers.items()
        }
        every = [group for own in groups.values() for group in own]
        for turn in range(max(map(len, every), default=0)):
            self._runs.passing([g[turn] for g in every if len(g) > turn and not self._runs.passing(g[:turn])])
        chains = {}
        for case, own in groups.items():
            passed = (next((v for v in group if self._runs.passing([v])), None) for group in own)
            changes = [variation.changes[0] for variation in passed if variation]
            chains[case] = [Variation(case, (*changes[:n],)) for n in range(len(changes), -1, -1)]
        whole = self._runs.passing(chain[0] for chain in chains.values())
        self._runs.passing([v for chain in chains.values() if chain[0] not in whole for v in chain])
        return {case: next(v for v in chain if self._runs.passing([v])) for case, chain in chains.items()}

    def _ranked(self, families: Sequence[Family]) -> Iterator[tuple[tuple[int, int], Variation]]:
        measured, turns = self._runs.measured, collections.Counter[tuple[Variation, int]]()
        starts = [own for family in families if (own := [c for c in family.starts if c in self.bases])]
        has_none = {own[0]: not measured[Variation(own[0])].has_reference for own in starts}
        for number, own in enumerate(sorted(starts, key=lambda own: has_none[own[0]])):
            later = min(number, 2) * _NEXT_FUNCTION + has_none[own[0]] * _NO_REFERENCE
            yield from (((-1, 0), self.bases[case]) for case in own)
            if guarded := self._legal(self.bases[own[0]], [GUARD_BANDS]):
                yield (later, 0), guarded
            base = self.bases[own[0]]
            as_written = Variation(own[0], (*(c for c in base.changes if c.kind is not ChangeKind.DTYPE),))
            others = self._runs.passing([as_written, *(self.bases[case] for case in own[1:])])
            low = [v for v in others if v != base and self._is_low_precision(v)][:1]
            yield from (((-1, 1), variation) for variation in low)
            for start in (base, *low):
                for priority, variation in self._proposed(start, is_first=start is base):
                    turns[start, priority] += 1
                    yield (priority and priority + later, turns[start, priority]), variation

    def _is_low_precision(self, variation: Variation) -> bool:
        comparisons = self._runs.measured[variation].comparisons
        return any(comparison.epsilon > _LOW_PRECISION_EPSILON for comparison in comparisons)

    def _proposed(self, base: Variation, is_first: bool) -> Iterator[tuple[int, Variation]]:
        proposer = self._proposers[base.case]
        proposals: Iterable[Proposal] = proposer.tensors(is_low_precision=not is_first)
        if is_first:
            # Sizes that fill their tiles take other paths, and also need the random weights.
            yield 2, Variation(base.case, (*(c for c in base.changes if c.kind is not ChangeKind.SIZE),))
            proposals = itertools.chain(proposer.options(), proposals, proposer.sizes(base))
        for priority, changes in proposals:
            if variation := self._legal(base, changes):
                yield priority, variation

    def _with_slack(self, variation: Variation) -> Variation:
        """Longer sums and larger values have more rounding, for which a tight tolerance has no room."""
        measured = self._runs.measured[variation]
        largest = max((value for found in measured.comparisons for _, value in found.tolerances), default=1.0)
        slack = next((slack for slack in _SLACKS if largest * slack <= _LOOSEST * 1.001), 1.0)
        is_rounding = ROOM < measured.needed <= ROOM * slack and measured.discard in (None, Discard.FAILED)
        return (
            replace(variation, slack=slack)
            if is_rounding and variation not in self.bases.values()
            else variation
        )

    def _or_unchecked(self, variation: Variation) -> Variation:
        """If only the library's call takes a new keyword, the reference disagrees. The calls still count."""
        extra = variation.case.extra.get(variation.changes[-1].argument) if variation.changes else None
        is_keyword = extra and extra.is_keyword and variation.slack == 1
        has_failed = is_keyword and self._runs.measured[variation].discard is Discard.FAILED
        return replace(variation, is_checked=False) if has_failed else variation


def _is_about_size(variation: Variation) -> bool:
    return bool(variation.changes) and variation.changes[-1].kind is ChangeKind.SIZE
