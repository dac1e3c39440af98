"""wmma: loads, stores and products of whole fragments, each of which is one or two of mma's.

PTX does not specify which lane holds which element. This is the layout of sm_80 and later.
"""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from mutkern.device.simulator import layout
from mutkern.device.simulator.access import SPACE_REGIONS, checked_access, gather, scatter
from mutkern.device.simulator.instruction import Instruction, defines
from mutkern.device.simulator.instructions.matrix import Product, element_bits, register_type
from mutkern.device.simulator.lanes import S32, S64, U64, Lanes, Type, where


@defines("wmma")
def fragment_operation(op: Instruction) -> None:
    op.require("sync")
    op.take("aligned")
    shape = op.require("m16n16k16", "m32n8k16", "m8n32k16", "m16n16k8", "m8n8k4", "m8n8k32", "m8n8k128")
    m, n, k = map(int, re.findall(r"\d+", shape))
    {"load": _load, "store": _store, "mma": _multiply}[op.require("load", "store", "mma")](op, m, n, k)


def _multiply(op: Instruction, m: int, n: int, k: int) -> None:
    for _ in "AB":  # their order in memory no longer matters
        op.require("row", "col")
    types = op.types if len(op.types) == 4 else [op.types[0], "f16", "f16", op.types[1]]
    a, b, c = (
        [op.read(operand, register_type(types[operand]), part) for part in range(op.part_count(operand))]
        for operand in (1, 2, 3)
    )
    if m < n:  # the hardware computes the transposed product
        a, b, m, n, types = b, a, n, m, [types[0], types[2], types[1], types[3]]
    steps = 2 if types[1] == "tf32" else 1  # the hardware rounds after each half of the depth
    product = Product.of(op, types, min(m, 16), k // steps)
    of_a, of_b = product.registers
    tiles = [(i, j) for i in range(m // product.rows) for j in range(n // 8)]
    of_c = len(c) // len(tiles)
    results = []
    for tile, (i, j) in enumerate(tiles):
        sums = c[tile * of_c :][:of_c]
        for step in range(steps):
            sums = product(a[(i * steps + step) * of_a :][:of_a], b[(j * steps + step) * of_b :][:of_b], sums)
        results += sums
    for part, word in enumerate(results):
        op.write(word, part)


def _elements(op: Instruction, matrix: str, m: int, n: int, k: int) -> Iterator[tuple[Lanes, Lanes]]:
    """The row and column of each of a lane's elements, in the order of the fragment's bits."""
    group, member = (op.lane >> 2).to(S64), (op.lane & 3).to(S64)
    if matrix in "cd":
        blocks = [
            (i + half, j) for i in range(0, max(m, n), 16) for j in range(0, min(m, n), 8) for half in (0, 8)
        ]
        for i, j in blocks[: m * n // 64]:
            places = ((group + i, member * 2 + (j + odd)) for odd in range(2))
            yield from ((column, row) if m < n else (row, column) for row, column in places)
        return
    size, packed = m if matrix == "a" else n, max(1, 32 // element_bits(op.types[0]))
    depths = range(0, k, 4 * packed)
    if size > 8 and (matrix == "a") == (m >= n):  # as the left operand of an mma
        blocks = [(i + half, depth) for i in range(0, size, 16) for depth in depths for half in (0, 8)]
    else:
        blocks = [(i, depth) for i in range(0, size, 8) for depth in depths]
    for i, depth in blocks:
        places = ((group + i, member * packed + (depth + e)) for e in range(packed))
        yield from (place if matrix == "a" else (place[1], place[0]) for place in places)


def _accesses(op: Instruction, m: int, n: int, k: int) -> tuple[Type, list[Any]]:
    """The unit in which a fragment is moved, and for each unit a function that checks and accesses it."""
    matrix, by_rows = op.require("a", "b", "c", "d"), op.require("row", "col") == "row"
    space, bits, is_store = op.take(*SPACE_REGIONS, "global") or "", element_bits(op.types[0]), matrix == "d"
    rows, columns = {"a": (m, k), "b": (k, n)}.get(matrix, (m, n))
    stride = op.read(2, S32).to(S64) if op.operand_count > 2 else columns if by_rows else rows
    # The elements of a register are neighbours in memory if they lie along its lines.
    is_along = by_rows == (matrix == "a" if matrix in "ab" else m >= n)
    unit, address = Type("u", max(bits, 32) if is_along else bits), int(not is_store)
    if space.startswith("shared") and matrix in "ab" and bits == 16:  # the hardware uses ldmatrix
        line = op.read(address, U64, 0) + op.read(address, U64, 1) | op.lane.to(U64).like(2) * stride
        op.fail_if((op.active & ((line & 15) > 0)).any(), layout.MISALIGNED)
    places = list(_elements(op, matrix, m, n, k))[:: unit.bits // bits]
    offsets = [
        (row * stride + column if by_rows else column * stride + row) * bits >> 3 for row, column in places
    ]
    check = partial(checked_access, op, address, unit.bits // 8, writes=is_store, space=space)
    return unit, [partial(check, offset=offset) for offset in offsets]


def _load(op: Instruction, m: int, n: int, k: int) -> None:
    builder, register = op.builder, register_type(op.types[0])
    unit, accesses = _accesses(op, m, n, k)
    place, words = builder.alloca(unit.vector), list[Lanes]()

    def read(lanes: Lanes, host: Lanes) -> None:
        before = Lanes(builder, unit, builder.load(place))
        builder.store(where(lanes, gather(host, unit, lanes), before).value, place)

    for i, access in enumerate(accesses):
        access(read)
        shift = i * unit.bits % register.bits
        value = Lanes(builder, unit, builder.load(place)).to(register) << shift
        words.append(words.pop() | value if shift else value)
    for part in range(op.part_count(0)):  # a fragment of halves holds its elements several times
        op.write(words[part % len(words)], part)


def _store(op: Instruction, m: int, n: int, k: int) -> None:
    register = register_type(op.types[0])
    unit, accesses = _accesses(op, m, n, k)
    for i, access in enumerate(accesses):
        part, shift = divmod(i * unit.bits, register.bits)
        value = (op.read(1, register, part) >> shift).to(unit)
        access(lambda lanes, host, value=value: scatter(host, value, lanes))
