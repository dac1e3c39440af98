"""Makes a KernelBench problem smaller, without making it another problem."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from mutkern import cache
from mutkern.imported.constants import constants, with_constants
from mutkern.imported.kernelbench_shapes import Shapes, shapes_of

Sizes = dict[str, int]

# A size keeps its remainder modulo the first of these if that is enough, and else modulo the second. A tail
# therefore stays a tail, and Triton compiles the same kernel as for the stated size.
_UNITS = (16, 4)
_SMALL = 8  # a constant up to this is a stride, a number of groups or the like
_DIVIDES = re.compile("group|head", re.IGNORECASE)
_LEAST_GAIN = 0.99  # a step that leaves more of the work is not worth a change to the problem
_INTERMEDIATE_FACTOR = 16  # an operator's result may be this many times larger than the limit


@dataclass(frozen=True)
class Kept:
    """What a reduction must leave as it is, because a solution may depend on it."""

    extents: Collection[int] = ()  # sizes of constants, and of any axis of any tensor
    tile: int = 1  # each size keeps its remainder modulo this
    all_but_batch: bool = False


def scaled_down(source: str, given: Mapping[str, int], max_elements: int, kept: Kept = Kept()) -> Sizes:
    """Returns smaller constants, with which the tensors have at most `max_elements` if that is possible."""
    key = (source, given, max_elements, sorted(kept.extents), kept.tile, kept.all_but_batch)
    found: Sizes = cache.remember(
        "sizes",
        cache.digest(key, cache.code_version("imported")),
        lambda: _Reduction(source, given, kept).down_to(max_elements),
    )
    return found


def _is_batch(name: str) -> bool:
    return "batch" in name.lower()


def is_tiled(name: str, shapes: Shapes) -> bool:
    """Whether a kernel may divide this size into tiles. A batch of images or sequences is not divided."""
    return not _is_batch(name) or len(shapes.inputs[0]) <= 2


class _Reduction:
    """Each step halves the largest constant that can be halved, together with those that equal it."""

    def __init__(self, source: str, given: Mapping[str, int], kept: Kept) -> None:
        self._source, self._kept = source, kept
        self._sizes = {**constants(source), **given}
        self._stated = self._shapes = shapes_of(with_constants(source, self._sizes))
        self._batches = {name for name in self._sizes if _is_batch(name)}
        self._free = [
            name
            for name, size in self._sizes.items()
            if name not in given
            and size not in kept.extents
            and (name in self._batches or (size > _SMALL and not kept.all_but_batch))
        ]

    def down_to(self, max_elements: int) -> Sizes:
        for unit in _UNITS:
            failed = set[tuple[str, ...]]()
            while max(self._shapes.elements, self._shapes.largest // _INTERMEDIATE_FACTOR) > max_elements:
                if not any(self._halve(group, unit, failed) for group in self._groups()):
                    break
        return self._sizes

    def _groups(self) -> list[tuple[str, ...]]:
        def alike(name: str) -> tuple[str, ...]:
            kind = (self._sizes[name], name in self._batches)
            return tuple(
                other for other in self._free if (self._sizes[other], other in self._batches) == kind
            )

        # A batch goes first, as nothing else depends on it.
        names = sorted(self._free, key=lambda name: -self._sizes[name] * (4 if name in self._batches else 1))
        singles = list(dict.fromkeys(group for name in names for group in (alike(name), (name,))))
        # Two sizes may be tied, as a norm's width is to that of an image.
        pairs = itertools.combinations(dict.fromkeys(map(alike, names)), 2)
        return [*singles, *(first + second for first, second in pairs)]

    def _half(self, name: str, unit: int) -> int | None:
        size, is_batch = self._sizes[name], name in self._batches
        tile = self._kept.tile if is_tiled(name, self._stated) else 1
        step = max(unit // 2 if is_batch else unit, tile)
        smaller = size % step + size // 2 // step * step
        return smaller if step <= smaller < size else None

    def _halve(self, group: tuple[str, ...], unit: int, failed: set[tuple[str, ...]]) -> bool:
        halves = {name: half for name in group if (half := self._half(name, unit))}
        old, sizes = self._sizes, self._sizes | halves
        # Sizes keep their order if that is enough. At any rate, a group or head keeps several channels.
        pairs = itertools.permutations(old.keys() - self._batches, 2)
        is_in_order = all(
            sizes[a] > sizes[b]
            for a, b in pairs
            if old[a] > old[b] and (unit == _UNITS[0] or _DIVIDES.search(b))
        )
        if group in failed or len(halves) < len(group) or not is_in_order:
            return False
        try:
            shapes = shapes_of(with_constants(self._source, sizes))
        except Exception:
            shapes = None
        if shapes is None or shapes.work > _LEAST_GAIN * self._shapes.work or not self._is_alike(shapes):
            failed.add(group)
            return False
        self._sizes, self._shapes = sizes, shapes
        return True

    def _is_alike(self, shapes: Shapes) -> bool:
        """No axis may shrink to one element, as an image's does in a deep network, or lose a kept size."""
        return all(
            now > 1 and was not in self._kept.extents for was, now in shapes.changed_from(self._shapes)
        )
