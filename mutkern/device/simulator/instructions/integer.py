"""Integer arithmetic and logic."""

import operator
from collections.abc import Callable

from mutkern.device.simulator.instruction import Instruction, defines
from mutkern.device.simulator.lanes import U32, Lanes, Type, where

# Operations whose operands and result all have the instruction's type. Atomics and reductions also use them.
OPERATIONS: dict[str, Callable[..., Lanes]] = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
OPERATIONS |= {"not": operator.invert, "brev": operator.methodcaller("call", "bitreverse")}
OPERATIONS |= {"abs": abs, "neg": operator.neg, "min": Lanes.at_most, "max": Lanes.at_least}


@defines(*OPERATIONS, floating=False)
def apply_operation(op: Instruction) -> None:
    op.write(OPERATIONS[op.name](*op.sources(op.bits_type())))


@defines("add", "sub", floating=False)
def add(op: Instruction) -> None:
    type = op.bits_type()
    a, b = op.sources(type)
    if op.take("sat"):
        op.write(a.call(f"{type.kind}{op.name}.sat", b))
    else:
        op.write(a + b if op.name == "add" else a - b)


@defines("mul", "mad", floating=False)
def multiply(op: Instruction) -> None:
    type, half = op.bits_type(), op.require("lo", "hi", "wide")
    a, b = op.read(1, type), op.read(2, type)
    product = a * b if half == "lo" else a.to(type.doubled) * b.to(type.doubled)
    if half == "hi":
        product = (product >> type.bits).to(type)
    op.write(product + op.read(3, product.type) if op.name == "mad" else product)


@defines("dp4a", floating=False)
def dot_product_of_bytes(op: Instruction) -> None:
    a, b, total = op.sources(U32)
    left, right = (Type(op.bits_type(position).kind, 8) for position in range(2))
    for shift in range(0, 32, 8):
        total = total + (a >> shift).to(left).to(U32) * (b >> shift).to(right).to(U32)
    op.write(total)


@defines("div", "rem", floating=False)
def divide(op: Instruction) -> None:
    a, b = op.sources(op.bits_type())
    by_zero = b.equals(0)
    if a.type.kind == "s":  # the lowest value over -1 would trap on the host
        quotient = where(b.equals(-1), -a, a / where(by_zero | b.equals(-1), 1, b))
    else:
        quotient = a / where(by_zero, 1, b)
    # PTX leaves division by zero open. A GPU gives all ones.
    op.write(where(by_zero, -1, quotient if op.name == "div" else a - quotient * b))


@defines("popc", "clz", floating=False)
def count_bits(op: Instruction) -> None:
    (a,) = op.sources(op.bits_type())
    op.write((a.call("ctpop") if op.name == "popc" else _leading_zeros(a)).to(U32))


@defines("bfind", floating=False)
def find_top_bit(op: Instruction) -> None:
    (a,) = op.sources(op.bits_type())
    a = where(a < 0, ~a, a).to(a.type.unsigned)
    zeros = _leading_zeros(a).to(U32)
    op.write(where(a.equals(0), -1, zeros if op.take("shiftamt") else zeros ^ a.type.bits - 1))


def _leading_zeros(a: Lanes) -> Lanes:
    for shift in (1, 2, 4, 8, 16, 32)[: a.type.bits.bit_length() - 1]:
        a = a | a >> shift
    return (~a).call("ctpop")
