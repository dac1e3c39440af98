"""Tensor cores: mma, and the instructions that move its fragments.

A row of a fragment lies in four neighbouring lanes, with as many elements in each as fit 32 bits.
"""

import functools
import math
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass

from mutkern.device.simulator.access import checked_access, gather
from mutkern.device.simulator.formats import FORMATS, HALF, SINGLE, TENSOR_FLOAT, Format, sum_for_rounding
from mutkern.device.simulator.instruction import INTEGER_TYPES, Instruction, defines
from mutkern.device.simulator.lanes import (
    F64,
    S32,
    S64,
    U16,
    U32,
    U64,
    WARP,
    Lanes,
    Type,
    where,
    with_rounding,
)

_LANES = range(WARP)
# An H100 aligns the terms of a sum with the largest one, and truncates each this many bits below it.
_KEPT_BITS = 25


@defines("ldmatrix", floating=False)
def load_matrices(op: Instruction) -> None:
    op.require_all("sync", "aligned", "m8n8")
    count, transposed = int(op.require("x1", "x2", "x4")[1]), op.take("trans")
    if op.types != ["b16"]:
        raise op.unsupported()

    def access(lanes: Lanes, rows: Lanes) -> None:
        def read(suppliers: list[int], offset: Lanes, type: Type) -> Lanes:
            addresses = rows.from_lanes(suppliers) + offset.to(S64)
            return gather(addresses, type, lanes.from_lanes(suppliers)).to(U32)

        for matrix in range(count):
            first = [8 * matrix + (lane % 4 * 2 if transposed else lane // 4) for lane in _LANES]
            if transposed:
                column = (op.lane >> 2) * 2
                value = read(first, column, U16) | read([lane + 1 for lane in first], column, U16) << 16
            else:
                value = read(first, (op.lane & 3) * 4, U32)
            op.write(value, matrix, op.active & lanes.from_lanes(first))

    checked_access(op, 1, 16, access, writes=False, lanes=op.active & (op.lane < 8 * count))


@defines("movmatrix", floating=False)
def transpose_matrix(op: Instruction) -> None:
    op.require_all("sync", "aligned", "m8n8", "trans")
    pairs, shift = op.read(1, U32), (op.lane >> 2 & 1) * 16
    low, high = (
        pairs.from_lanes([(lane % 4 * 2 + row) * 4 + lane // 8 for lane in _LANES]) >> shift
        for row in range(2)
    )
    op.write(low & 0xFFFF | high << 16)


@defines("mma")
def multiply_accumulate(op: Instruction) -> None:
    op.require_all("sync", "aligned", "row", "col")
    shape = op.require(*(f"m{rows}n8k{2**power}" for rows in (8, 16) for power in range(2, 9)))
    rows, _, depth = map(int, re.findall(r"\d+", shape))
    if len(op.types) != 4 or (rows == 8 and op.types[1] == "f16"):  # that is four products of another layout
        raise op.unsupported()
    fragments = (
        [op.read(operand, register_type(op.types[operand]), part) for part in range(op.part_count(operand))]
        for operand in (1, 2, 3)
    )
    for part, word in enumerate(Product.of(op, op.types, rows, depth)(*fragments)):
        op.write(word, part)


def element_bits(type: str) -> int:
    return (FORMATS[type].storage if type in FORMATS else INTEGER_TYPES[type]).bits


def register_type(type: str) -> Type:
    return U64 if type == "f64" else U32


@dataclass(frozen=True)
class Product:
    """D = A * B + C, where D has 8 columns. It takes and returns the registers of fragments."""

    types: Sequence[str]  # of D, A, B and C
    rows: int
    depth: int
    mode: str | None  # satfinite, how fp64 rounds, or how single bits combine

    @staticmethod
    def of(op: Instruction, types: Sequence[str], rows: int, depth: int) -> "Product":
        modes = {"s32": ("satfinite",), "f64": ("rn", "rz", "rm", "rp")}.get(types[0], ())
        if types[1] == "b1":
            op.require("popc")
            return Product(types, rows, depth, op.require("and", "xor"))
        return Product(types, rows, depth, op.take(*modes))

    @property
    def registers(self) -> tuple[int, int]:
        """How many hold A, and how many B."""
        of_b = self.depth * element_bits(self.types[1]) // (4 * register_type(self.types[1]).bits)
        return of_b * self.rows // 8, of_b

    def __call__(self, *fragments: list[Lanes]) -> list[Lanes]:
        a, b, c = map(_elements, fragments, self.types[1:])
        if self.types[0] == "s32":
            return list(map(self._integer_sum, c, self._terms(a, b)))
        if self.types[0] == "f64":
            return [self._double_sum(*given).view(U64) for given in zip(c, self._terms(a, b), strict=True)]
        target, source = (FORMATS[name] for name in self.types[:2])
        is_fp8 = source.storage.bits == 8
        powers = self._terms(*([_power(x, HALF if is_fp8 else source) for x in matrix] for matrix in (a, b)))
        results = []
        for pairs, sizes, start in zip(self._terms(a, b), powers, c, strict=True):
            if not is_fp8:
                total = _aligned_sum(start, pairs, sizes, target)
            else:  # as two products of halves, one for each half of a register, which are then added to C
                total = start.like(0.0)
                for half in range(2):
                    ks = [k for k in range(self.depth) if k // 2 % 2 == half]
                    total = _aligned_sum(total, [pairs[k] for k in ks], [sizes[k] for k in ks], target)
                total = target.round(sum_for_rounding(total, start, "rn"), "rn")
            results.append(target.encode(total).to(U32))
        return results if target == SINGLE else [results[0] | results[1] << 16, results[2] | results[3] << 16]

    def _terms(self, a: list[Lanes], b: list[Lanes]) -> list[list[tuple[Lanes, Lanes]]]:
        """For each of a lane's results, the pairs of elements whose products it sums."""
        halves, packed = self.rows // 8, len(b) // self.registers[1]
        ks = range(4 * len(b))

        def spread(elements: list[Lanes], register: int, k: int, groups: list[int]) -> Lanes:
            return elements[register * packed + k % packed].from_lanes(
                [4 * g + k // packed % 4 for g in groups]
            )

        rows = [
            [spread(a, k // (4 * packed) * halves + half, k, [lane // 4 for lane in _LANES]) for k in ks]
            for half in range(halves)
        ]
        columns = [
            [spread(b, k // (4 * packed), k, [lane % 4 * 2 + odd for lane in _LANES]) for k in ks]
            for odd in range(2)
        ]
        return [list(zip(row, column, strict=True)) for row in rows for column in columns]

    def _integer_sum(self, start: Lanes, pairs: list[tuple[Lanes, Lanes]]) -> Lanes:
        if self.mode in ("and", "xor"):
            terms = [(x & y if self.mode == "and" else x ^ y).call("ctpop") for x, y in pairs]
        else:
            terms = [x * y for x, y in pairs]
        total = functools.reduce(operator.add, terms)
        return start.call("sadd.sat", total) if self.mode == "satfinite" else start + total

    def _double_sum(self, total: Lanes, pairs: list[tuple[Lanes, Lanes]]) -> Lanes:
        for x, y in pairs:
            total = with_rounding(self.mode or "rn", lambda a, b, c: a.call("fma", b, c), x, y, total)
        return total


def _elements(words: list[Lanes], name: str) -> list[Lanes]:
    """A fragment's elements in order, as float64 or int32. Single bits stay together in their words."""
    format = FORMATS.get(name)
    type = format.storage if format else S32 if name == "b1" else INTEGER_TYPES[name]
    words = [word & ~0x1FFF for word in words] if format == TENSOR_FLOAT else words
    shifts = range(0, words[0].type.bits, type.bits)
    if format:
        return [format.decode((word >> shift).to(type)).to(F64) for word in words for shift in shifts]
    unused, extended = 32 - type.bits, Type(type.kind, 32)
    return [(word.to(extended) << unused - shift >> unused).to(S32) for word in words for shift in shifts]


def _power(value: Lanes, format: Format) -> Lanes:
    """Two to the power of the value's stored exponent, or zero if the value is zero."""
    return where(value.equals(0.0), 0.0, format.power_of_two(value).at_most(2.0**200))


def _aligned_sum(
    start: Lanes, pairs: Sequence[tuple[Lanes, Lanes]], powers: Sequence[tuple[Lanes, Lanes]], target: Format
) -> Lanes:
    top = functools.reduce(Lanes.at_least, (x * y for x, y in powers), _power(start, target))
    scale = start.like(2.0**_KEPT_BITS) / top.at_least(2.0**-133)
    terms = ((term * scale).call("trunc") for term in (start, *(x * y for x, y in pairs)))
    total = functools.reduce(operator.add, terms, start.like(0.0)) / scale
    if target != SINGLE:
        return target.round(total, "rn") + 0.0
    return where(abs(total) >= 2.0**128, total * math.inf, target.round(total, "rz")) + 0.0
