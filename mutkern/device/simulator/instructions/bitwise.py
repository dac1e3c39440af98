"""Moves, truth tables, shifts and bit fields."""

from mutkern.device.simulator.instruction import Instruction, defines
from mutkern.device.simulator.lanes import U32, U64, Lanes, Type, where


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


@defines("prmt", floating=False)
def permute_bytes(op: Instruction) -> None:
    low, high, selectors = op.sources(U32)
    both = high.to(U64) << 32 | low.to(U64)
    result = low.like(0)
    for i in range(4):
        selector = selectors >> 4 * i
        byte = (both >> ((selector & 7) * 8).to(U64)).to(U32) & 0xFF
        result = result | where((selector & 8) > 0, (byte >> 7) * 0xFF, byte) << 8 * i
    op.write(result)
