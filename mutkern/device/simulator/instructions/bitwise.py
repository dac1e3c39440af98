"""Moves, truth tables, shifts and bit fields."""

from mutkern.device.simulator.instruction import Instruction, defines
from mutkern.device.simulator.lanes import S32, U32, U64, Lanes, Type, where


@defines("mov")
def move(op: Instruction) -> None:
    """Copies a value. It also packs `{a, b}` into one register or unpacks one, lowest part first."""
    whole = op.bits_type()
    value = None
    piece = Type("u", whole.bits // op.part_count(1))
    for i in range(op.part_count(1)):
        shifted = op.read(1, piece, i).to(whole.unsigned) << i * piece.bits
        value = shifted if value is None else value | shifted
    assert value is not None
    piece = Type("u", whole.bits // op.part_count(0))
    for i in range(op.part_count(0)):
        op.write((value >> i * piece.bits).to(piece), i)


@defines("lop3", floating=False)
def truth_table(op: Instruction) -> None:
    a, b, c, table = op.sources(U32)
    result = a.like(0)
    for row in range(8):
        term = (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        result = result | (term & -(table >> row & 1))
    op.write(result)


def _shift_left(value: Lanes, count: Lanes) -> Lanes:
    """Shifts left. A count beyond the width gives zero."""
    top = value.type.bits - 1
    return where(count > top, 0, value << count.at_most(top).to(value.type))


def _shift_right(value: Lanes, count: Lanes) -> Lanes:
    top = value.type.bits - 1
    shifted = value >> count.at_most(top).to(value.type)
    return shifted if value.type.kind == "s" else where(count > top, 0, shifted)


@defines("shl", "shr", floating=False)
def shift(op: Instruction) -> None:
    value, count = op.read(1, op.bits_type()), op.read(2, U32)
    op.write(_shift_left(value, count) if op.name == "shl" else _shift_right(value, count))


@defines("shf", floating=False)
def funnel_shift(op: Instruction) -> None:
    low, high, count = op.sources(U32)
    count = (count.at_most(32) if op.require("clamp", "wrap") == "clamp" else count & 31).to(U64)
    both = high.to(U64) << 32 | low.to(U64)
    op.write((both << count >> 32 if op.require("l", "r") == "l" else both >> count).to(U32))


@defines("bfe", floating=False)
def extract_field(op: Instruction) -> None:
    value = op.read(1, op.bits_type())
    start, length = op.read(2, U32) & 0xFF, op.read(3, U32) & 0xFF
    mask = ~_shift_left(value.like(-1), length)
    field = _shift_right(value, start) & mask
    if value.type.kind == "s":
        negative = (_shift_right(value, start + length - 1) & 1).equals(1) & (length > 0)
        field = where(negative, field | ~mask, field)
    op.write(field)


@defines("bfi", floating=False)
def insert_field(op: Instruction) -> None:
    field, value = op.read(1, op.bits_type()), op.read(2, op.bits_type())
    start, length = op.read(3, U32) & 0xFF, op.read(4, U32) & 0xFF
    mask = _shift_left(~_shift_left(value.like(-1), length), start)
    op.write(value & ~mask | _shift_left(field, start) & mask)


@defines("bmsk", "szext", floating=False)
def mask_or_extend(op: Instruction) -> None:
    clamps = op.require("clamp", "wrap") == "clamp"
    first, width = (count.at_most(32) if clamps else count & 31 for count in op.sources(U32))
    if op.name == "bmsk":
        op.write(_shift_left(~_shift_left(width.like(-1), width), first))
    else:
        unused = width.like(32) - width
        op.write(_shift_right(_shift_left(op.read(1, op.bits_type()), unused), unused))


@defines("fns", floating=False)
def find_nth_set_bit(op: Instruction) -> None:
    mask, base, offset = op.sources(S32)
    base, found, seen = base & 31, mask.like(-1), mask.like(0)
    for distance in range(32):
        position = where(offset < 0, base - distance, base + distance)
        is_set = (_shift_right(mask.to(U32), position.to(U32)) & 1).equals(1)
        seen = seen + is_set.to(S32)
        found = where(is_set & seen.equals(abs(offset)), position, found)
    op.write(where(offset.equals(0) & (mask >> base & 1).equals(1), base, found))


# The selectors that the two low bits of the last operand stand for, in each mode of prmt.
_PERMUTATIONS = {
    "f4e": 0x6543_5432_4321_3210,
    "b4e": 0x0123_7012_6701_5670,
    "rc8": 0x3333_2222_1111_0000,
    "ecl": 0x3333_3222_3211_3210,
    "ecr": 0x3210_2210_1110_0000,
    "rc16": 0x3232_1010_3232_1010,
}


@defines("prmt", floating=False)
def permute_bytes(op: Instruction) -> None:
    low, high, selectors = op.sources(U32)
    if mode := op.take(*_PERMUTATIONS):
        position = ((selectors & 3) * 16).to(U64)
        selectors = (position.like(_PERMUTATIONS[mode]) >> position).to(U32)
    both = high.to(U64) << 32 | low.to(U64)
    result = low.like(0)
    for i in range(4):
        selector = selectors >> 4 * i
        byte = (both >> ((selector & 7) * 8).to(U64)).to(U32) & 0xFF
        result = result | where((selector & 8) > 0, (byte >> 7) * 0xFF, byte) << 8 * i
    op.write(result)
