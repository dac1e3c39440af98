"""Proposes changes for one test case, from its arguments and from the constants of the mutated files."""

import ast
import collections
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mutkern.corpus.program import Program
from mutkern.model import ChangeKind
from mutkern.subjects.library.variations.function import is_tolerance
from mutkern.subjects.library.variations.model import (
    GUARD_BANDS,
    Case,
    Change,
    Parameter,
    Role,
    Variation,
    leaves,
)

_DTYPES = ("torch.float32", "torch.float16", "torch.bfloat16")
_UNEVEN = "torch.arange(x.numel(), device=x.device).view(x.shape).cos().to(x.dtype)"
_SMALL, _LARGE, _HUGE = "lambda x: x * 1e-3", "lambda x: x * 30", "lambda x: x * 300"
_TRANSPOSED = "lambda x: x.mT.contiguous().mT"
_PADDED = "lambda x: torch.cat([x, x * torch.nan], -1)[..., : x.shape[-1]]"
_SPACED = "lambda x: torch.stack([x, -x], -1)[..., 0]"
# More rows than any GPU has multiprocessors, and rows that are longer than the usual tiles.
_MANY, _LONG = 301, (1031, 4099)
_VERY_MANY = 65539  # more than a grid may have in its second dimension
_FEW, _USUAL_ELEMENTS, _LARGEST_STEP = 5, 2**14, 128
_MOST_ELEMENTS, _THRESHOLDS = 2**18 + 2**10, range(256, 2**17 + 1)

Proposal = tuple[int, tuple[Change, ...]]  # with its priority. Those with 0 open other code, and come first


@dataclass(frozen=True)
class Hints:
    """What the mutated files compare their arguments with."""

    thresholds: list[int]
    choices: list[set[str]]  # strings that one expression is compared with

    @classmethod
    def of(cls, program: Program) -> "Hints":
        numbers, choices = set[int](), collections.defaultdict[str, set[str]](set)
        for name, text in program.sources:
            numbers |= {int(found) for found in re.findall(r"(?<![\w.])\d+(?![\w.])", _code(name, text))}
            numbers |= {2 ** int(n) for n in re.findall(r"\b(?:1 ?<<|2 ?\*\*) ?(1?\d)\b", text)}
            for node in ast.walk(ast.parse(text)) if name.endswith(".py") else ():
                if isinstance(node, ast.Compare):
                    inner = (n for side in node.comparators for n in ast.walk(side))
                    texts = (n.value for n in inner if isinstance(n, ast.Constant))
                    choices[ast.unparse(node.left)] |= {repr(t) for t in texts if isinstance(t, str)}
        # A limit in bytes, such as 65536 // x.element_size(), is a quarter of that in float32.
        is_in_bytes = any("element_size" in text for _, text in program.sources)
        numbers |= {n // 4 for n in numbers if is_in_bytes and n >= 2**15}
        return cls(sorted(n for n in numbers if n in _THRESHOLDS), list(choices.values()))


def _code(name: str, text: str) -> str:
    return re.sub(r"(?s:\"\"\".*?\"\"\")|#.*" if name.endswith(".py") else r"(?s:/\*.*?\*/)|//.*", "", text)


@dataclass(frozen=True)
class _Leaf:
    argument: str
    index: int
    text: str
    seen: tuple[str, ...]

    def to(self, kind: ChangeKind, value: object) -> Change:
        return Change(kind, self.argument, str(value), self.index, self.seen)


class Proposer:
    """`others` are the other cases of the same test function."""

    def __init__(self, case: Case, others: Sequence[Case], hints: Hints) -> None:
        self.case, self._hints, self._leaves = case, hints, list[_Leaf]()
        literals = {p.name: p.default for p in case.extra.values() if p.role is Role.LITERAL}
        for name, text in {**case.arguments, **literals}.items():
            if is_tolerance(name) or re.search("seed|device", name.lower()):
                continue
            own = [*map(ast.unparse, leaves(text))]
            rows = [[*map(ast.unparse, leaves(other.arguments.get(name, text)))] for other in (case, *others)]
            is_offsets = len(own) > 1 and own[0] == "0"  # such as cu_seqlens, which must stay sorted
            for index, leaf in [*enumerate(own)][-1 if is_offsets else 0 :]:
                seen = (row[index - len(own)] for row in rows if len(row) >= len(own) - index)
                self._leaves.append(_Leaf(name, index, leaf, tuple(dict.fromkeys(seen))))
        numbers = [leaf for leaf in self._leaves if leaf.text.isdigit() and leaf.text != "0"]
        self._tiles = [leaf for leaf in numbers if _is_tile(leaf)]
        self._sizes = [leaf for leaf in numbers if leaf not in self._tiles]

    def _extra(self, *roles: Role) -> list[Parameter]:
        return [parameter for parameter in self.case.extra.values() if parameter.role in roles]

    def groundwork(self) -> Iterator[list[Change]]:
        """The changes that help with most faults, and so go into every variation. Each has alternatives."""
        for parameter in self._extra(Role.WEIGHTS):
            yield [Change(ChangeKind.CONSTANT, parameter.name, "True")]
        for parameter in self._extra(Role.CONSTANT):
            values = ("lambda x: torch.rand_like(x)", f"lambda x: x + {_UNEVEN} / 2")
            yield [Change(ChangeKind.CONSTANT, parameter.name, value) for value in values]
        for parameter in self._extra(Role.UPSTREAM):
            yield [Change(ChangeKind.CONSTANT, parameter.name, f"lambda x: x * {_UNEVEN}")]
        for parameter in self._extra(Role.GRADIENT):
            yield [Change(ChangeKind.GRADIENT, parameter.name, "True")]
        low = [leaf for leaf in self._leaves if leaf.text in _DTYPES[1:] and _DTYPES[0] not in leaf.seen]
        for leaf in low:  # rounding hides small errors
            yield [leaf.to(ChangeKind.DTYPE, _DTYPES[0])]
        choices = {leaf: _ragged(int(leaf.text)) for leaf in self._sizes}
        for leaf in sorted(self._sizes, key=lambda leaf: int(leaf.text))[:-1]:
            sizes = {leaf: own[0] if own else int(leaf.text) for leaf, own in choices.items()}
            if math.prod(sizes.values()) > _USUAL_ELEMENTS and sizes[leaf] > _FEW:
                choices[leaf].insert(0, _FEW)
        taken = {int(leaf.text) for leaf in self._sizes}
        for leaf in (leaf for leaf in reversed(self._sizes) if choices[leaf]):
            # Equal sizes would hide one that is used in the place of another.
            taken.add(first := next(n for n in itertools.count(choices[leaf][0], 2) if n not in taken))
            yield [leaf.to(ChangeKind.SIZE, size) for size in (first, *choices[leaf][1:])]

    def options(self) -> Iterator[Proposal]:
        """Other flags, choices, numbers and dtypes."""
        for leaf in self._leaves:
            if leaf.text in ("True", "False"):
                yield 0, (leaf.to(ChangeKind.ARGUMENT, leaf.text == "False"),)
            elif leaf.text.startswith("torch.") and re.search("float|half", leaf.text):
                others = (dtype for dtype in _DTYPES[1:] if dtype not in leaf.seen)
                yield from ((4, (leaf.to(ChangeKind.DTYPE, dtype),)) for dtype in others)
            elif re.fullmatch(r"\d+\.\d+|[\d.]+e-\d+", leaf.text):
                value = float(leaf.text)
                other = 0.25 if value < 1e-3 else round(value * 0.7, 6)
                yield 3, (leaf.to(ChangeKind.ARGUMENT, other),)
            elif leaf.text == "None" and "scale" in leaf.argument:
                yield 3, (leaf.to(ChangeKind.ARGUMENT, 0.3),)
            for group in (group for group in self._hints.choices if leaf.text in group):
                yield from ((2, (leaf.to(ChangeKind.ARGUMENT, x),)) for x in sorted(group - {*leaf.seen}))
        for leaf in self._tiles:
            sizes = (
                size
                for size in (int(leaf.text) // 2, int(leaf.text) * 2)
                if size and str(size) not in leaf.seen
            )
            yield from ((2, (leaf.to(ChangeKind.SIZE, size),)) for size in sizes)
        for parameter in self._extra(Role.OPTIONAL):
            yield 0, (Change(ChangeKind.ARGUMENT, parameter.name, "True"),)

    def sizes(self, base: Variation) -> Iterator[Proposal]:
        now = {leaf: self._size_in(base, leaf) for leaf in self._sizes}
        longest = max(
            now, key=lambda leaf: (leaf is self._sizes[-1]) + math.log(int(leaf.text)), default=None
        )
        for leaf in reversed(self._sizes):
            later = 0 if leaf is longest else 2
            most = max(int(size) for size in leaf.seen if size.isdigit())
            beyond = [n + 3 for n in self._hints.thresholds if n >= most][-2:]
            wanted = [(3 + later // 2, 1), (2 + later // 2, _MANY)]
            wanted += [(3 + 2 * later, size) for size in (*_LONG, *beyond)]
            wanted += [(4, _VERY_MANY)] * (leaf is not longest or len(self._sizes) == 1)
            for priority, size in wanted:
                if changes := self._resized(now, leaf, size, longest):
                    yield priority, changes
                    # Only with several tiles does a wrong mask let the last one run past the end.
                    if leaf is longest and size == _LONG[0]:
                        yield priority, (*changes, GUARD_BANDS)

    def _resized(
        self, now: dict[_Leaf, int], leaf: _Leaf, size: int, longest: _Leaf | None
    ) -> tuple[Change, ...]:
        """Shrinks the other sizes to make room. One that the groundwork left aligned stays aligned."""
        steps = {other: min(n & -n, _LARGEST_STEP) if n % 16 == 0 else 1 for other, n in now.items()}
        sizes = now | {leaf: -(-size // steps[leaf]) * steps[leaf]}
        for other in sorted(now, key=lambda other: (other is longest, -now[other])):
            if other is not leaf and math.prod(sizes.values()) > _MOST_ELEMENTS:
                sizes[other] = min(now[other], max(2, steps[other]))
        if sizes[leaf] == now[leaf] or math.prod(sizes.values()) > max(
            _MOST_ELEMENTS, math.prod(now.values())
        ):
            return ()
        changed = [other for other in now if other is not leaf and sizes[other] != now[other]]
        return tuple(each.to(ChangeKind.SIZE, sizes[each]) for each in (*changed, leaf))

    def _size_in(self, base: Variation, leaf: _Leaf) -> int:
        own = (c.value for c in base.changes if (c.argument, c.leaf) == (leaf.argument, leaf.index))
        return int(next(own, leaf.text))

    def tensors(self, is_low_precision: bool) -> Iterator[Proposal]:
        """Other values and layouts. Those from `rand` keep their range, as they may be probabilities."""
        draws = self._extra(Role.NORMAL, Role.UNIFORM)
        for number, draw in enumerate(draws):
            wanted = [(1, ChangeKind.VALUES, _SMALL)]
            if draw.role is Role.NORMAL:
                wanted += [(1, ChangeKind.VALUES, _LARGE), (2, ChangeKind.VALUES, "lambda x: x + 10")]
                wanted += [(3, ChangeKind.VALUES, "lambda x: x - 200"), (3, ChangeKind.VALUES, _HUGE)]
                wanted += [(4, ChangeKind.VALUES, "lambda x: x.round()")]
            if not is_low_precision:
                wanted += [(1, ChangeKind.LAYOUT, _TRANSPOSED if draw.axes > 1 else _SPACED)]
                wanted += [(2, ChangeKind.LAYOUT, _PADDED)] * bool(draw.axes)
            for priority, kind, value in wanted:
                later = min(number, 1 if kind is ChangeKind.LAYOUT else 4) + 2 * is_low_precision
                yield priority + later, (Change(kind, draw.name, value),)


def _is_tile(leaf: _Leaf) -> bool:
    """A library may accept a block size that is no power of two, without being meant for one."""
    is_named = re.search(r"(block|chunk|tile|page)_?size|align|warps", leaf.argument.lower())
    return bool(is_named) and all(size.isdigit() and int(size).bit_count() == 1 for size in leaf.seen)


def _ragged(size: int) -> list[int]:
    """Sizes that fill no tile, and are small. The later ones are for a library that refuses the first."""
    if size > 256:
        return [197, 208, 256]
    if size > 16:
        return [size * 3 // 4 + 1, size * 3 // 4] if size % 16 == 0 else []
    return [3] if size <= 2 else [] if size % 2 else [max(size - 1, 5), size + 4]
