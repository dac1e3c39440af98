"""The sizes at which a KernelBench solution is tried. Only the stated one is known to be legal for it."""

from collections.abc import Iterator
from dataclasses import dataclass

from mutkern.imported.constants import constants, with_constants
from mutkern.imported.kernelbench_declare import asked_sizes, copied_constants
from mutkern.imported.kernelbench_shapes import Shapes, shapes_of
from mutkern.imported.kernelbench_sizes import Kept, Sizes, is_tiled, scaled_down
from mutkern.imported.solution_text import numbers_in
from mutkern.model import Symptom
from mutkern.verification.own_inputs import Outcome
from mutkern.verification.task import Benchmark

_USUAL_TILE = 128
# A kernel may take its tiles in groups, or work on a size that was first divided, as by pooling.
_TILES_IN_GROUP = 8
# A tile that does not fit shows in these ways, or else as a stray access.
_OF_A_TAIL = (Symptom.UNWRITTEN, Symptom.STRAY_WRITE, Symptom.CRASH, Symptom.HANG)


@dataclass(frozen=True)
class Size:
    constants: Sizes
    shapes: Shapes
    keeps_numbers: bool  # no size has changed that the solution spells out
    keeps_tiles: bool  # each size has the same remainder as before, modulo the solution's tiles
    needs_whole_tiles: bool

    @property
    def is_like_stated(self) -> bool:
        return self.keeps_numbers and self.keeps_tiles

    def convicts(self, outcome: Outcome) -> bool:
        """Whether a failure at this size is the solution's own, as far as its source tells."""
        is_tail = self.needs_whole_tiles or outcome.symptom in _OF_A_TAIL or outcome.trace.stray_access
        return bool(outcome.symptom) and self.keeps_numbers and (self.keeps_tiles or not is_tail)


class Ladder:
    """`stated` has the user's sizes, where those were given."""

    def __init__(self, benchmark: Benchmark, solution: str) -> None:
        self._source, self._most = benchmark.source, benchmark.settings.max_elements
        self._given = {
            name: high for name, (_, high) in asked_sizes(self._source, benchmark.settings).items()
        }
        self._numbers = numbers_in(solution, copied_constants(solution, self._source))
        # Such a number may have been worked out from a size. A power of ten is rather an epsilon.
        self.has_sizes = any(n >= 32 and str(n).rstrip("0") != "1" for n in self._numbers.fixed)
        self._stated = constants(self._source) | self._given
        self.stated = self._size(self._stated)

    def reduced(self) -> Iterator[Size]:
        """From the smallest, to one that changes nothing but the batch."""
        fixed, tile, seen = self._numbers.fixed, self._numbers.tile, []
        for kept in (
            Kept(),
            Kept(fixed),
            Kept(fixed, min(tile, _USUAL_TILE)),
            Kept(fixed, tile),
            Kept(all_but_batch=True),
        ):
            if (sizes := scaled_down(self._source, self._given, self._most, kept)) not in seen:
                seen.append(sizes)
                yield self._size(sizes)

    def in_whole_groups(self, size: Size) -> Iterator[Size]:
        """Gives back to one size after another its remainder modulo a group of tiles, and at last to all.

        Sizes that are equal in the problem may have to be, so they change together.
        """
        group, shapes = _TILES_IN_GROUP * self._numbers.tile, self.stated.shapes
        larger = {
            name: now + lacking
            for name, now in size.constants.items()
            if is_tiled(name, shapes) and (lacking := (self._stated[name] - now) % group)
        }
        equal = [tuple(n for n in larger if self._stated[n] == self._stated[name]) for name in larger]
        for names in filter(None, dict.fromkeys([*equal, tuple(larger)])):
            try:
                found = self._size(size.constants | {name: larger[name] for name in names})
            except Exception:  # the model ties these sizes to others
                continue
            yield found

    def _size(self, sizes: Sizes) -> Size:
        before, after = (shapes_of(with_constants(self._source, own)) for own in (self._stated, sizes))
        changed = {(self._stated[name], size) for name, size in sizes.items() if size != self._stated[name]}
        tiled = (name for name in sizes if is_tiled(name, before))
        keeps_tiles = all((self._stated[name] - sizes[name]) % self._numbers.tile == 0 for name in tiled)
        changed |= after.changed_from(before)
        keeps_numbers = not any(was in self._numbers.fixed for was, _ in changed)
        return Size(sizes, after, keeps_numbers, keeps_tiles, self._numbers.rounds_down)
