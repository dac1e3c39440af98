"""Tensor cores: mma, and the instructions that move its fragments.

A row of a fragment lies in four neighbouring lanes, with as many elements in each as fit 32 bits.
"""

import functools
import math
import operator
from collections.abc import Sequence

from mutkern.device.simulator.access import checked_access, gather
from mutkern.device.simulator.formats import FORMATS, HALF, SINGLE, TENSOR_FLOAT, Format, sum_for_rounding
from mutkern.device.simulator.instruction import Instruction, defines
from mutkern.device.simulator.lanes import F64, S32, S64, U16, U32, WARP, Lanes, Type, where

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
    depth = int(op.require("m16n8k4", "m16n8k8", "m16n8k16", "m16n8k32").rpartition("k")[2])
    if len(op.types) != 4 or op.types[0] not in ("f32", "f16", "s32") or op.types[0] != op.types[3]:
        raise op.unsupported()
    a, b, c = (_elements(op, operand) for operand in (1, 2, 3))
    packed = 32 // op.bits_type(1).bits
    saturates = op.take("satfinite")

    # For each k: what a lane needs of A for its two rows, and of B for its two columns.
    def spread(elements: list[Lanes], register: int, k: int, groups: list[int]) -> Lanes:
        return elements[register * packed + k % packed].from_lanes([4 * g + k // packed % 4 for g in groups])

    def operands(a: list[Lanes], b: list[Lanes]) -> list[list[tuple[Lanes, Lanes]]]:
        rows = [
            [spread(a, k // (4 * packed) * 2 + half, k, [lane // 4 for lane in _LANES]) for k in range(depth)]
            for half in range(2)
        ]
        columns = [
            [spread(b, k // (4 * packed), k, [lane % 4 * 2 + odd for lane in _LANES]) for k in range(depth)]
            for odd in range(2)
        ]
        return [list(zip(row, column, strict=True)) for row in rows for column in columns]

    if op.types[0] == "s32":
        for part, (pairs, start) in enumerate(zip(operands(a, b), c, strict=True)):
            products = functools.reduce(operator.add, (x * y for x, y in pairs))
            op.write(start.call("sadd.sat", products) if saturates else start + products, part)
        return
    target, source = (FORMATS[name] for name in op.types[:2])
    is_fp8 = source.storage.bits == 8
    powers = operands(*([_power(x, HALF if is_fp8 else source) for x in matrix] for matrix in (a, b)))
    results = []
    for pairs, sizes, start in zip(operands(a, b), powers, c, strict=True):
        if not is_fp8:
            total = _aligned_sum(start, pairs, sizes, target)
        else:  # as two products of halves, one for each half of a register, which are then added to C
            total = start.like(0.0)
            for half in range(2):
                ks = [k for k in range(depth) if k // 2 % 2 == half]
                total = _aligned_sum(total, [pairs[k] for k in ks], [sizes[k] for k in ks], target)
            total = target.round(sum_for_rounding(total, start, "rn"), "rn")
        results.append(target.encode(total).to(U32))
    if target != SINGLE:
        results = [results[0] | results[1] << 16, results[2] | results[3] << 16]
    for part, result in enumerate(results):
        op.write(result, part)


def _elements(op: Instruction, operand: int) -> list[Lanes]:
    """A fragment's elements in order, as float64 or int32."""
    type, format = op.bits_type(operand), FORMATS.get(op.types[operand])
    words = [op.read(operand, U32, part) for part in range(op.part_count(operand))]
    words = [word & ~0x1FFF for word in words] if format == TENSOR_FLOAT else words
    fields = [(word >> shift).to(type) for word in words for shift in range(0, 32, type.bits)]
    return [format.decode(field).to(F64) if format else field.to(S32) for field in fields]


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
