"""Integer arithmetic and logic."""

import operator
from collections.abc import Callable

from mutkern.device.simulator import layout
from mutkern.device.simulator.instruction import Instruction, defines
from mutkern.device.simulator.lanes import S32, S64, U32, Lanes, Type, where

# Operations whose operands and result all have the instruction's type. Atomics and reductions also use them.
OPERATIONS: dict[str, Callable[..., Lanes]] = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
OPERATIONS |= {"not": operator.invert, "brev": operator.methodcaller("call", "bitreverse")}
OPERATIONS |= {"abs": abs, "neg": operator.neg, "min": Lanes.at_most, "max": Lanes.at_least}
OPERATIONS |= {
    "cnot": lambda a: a.equals(0).to(a.type),
    "sad": lambda a, b, c: c + where(a < b, b - a, a - b),
}


@defines(*OPERATIONS, floating=False)
def apply_operation(op: Instruction) -> None:
    op.write(OPERATIONS[op.name](*op.sources(op.bits_type())))


def _sum(op: Instruction, a: Lanes, b: Lanes) -> Lanes:
    """Adds or subtracts. `addc`, `subc` and `madc` take in the carry flag, and `.cc` sets it."""
    subtracts = op.name.startswith("sub")
    if op.take("sat"):
        return a.call(f"{a.type.kind}{'sub' if subtracts else 'add'}.sat", b)
    reads_carry, sets_carry = op.name.endswith("c"), op.take("cc")
    if not (reads_carry or sets_carry):
        return a - b if subtracts else a + b
    # A GPU subtracts by adding the complement and one, so after a subtraction the flag means "no borrow".
    type, a, b = a.type, a.to(a.type.unsigned), (~b if subtracts else b).to(a.type.unsigned)
    total = a + b + (op.read_internal(layout.CARRY).to(a.type) if reads_carry else int(subtracts))
    if sets_carry:
        op.write_internal(layout.CARRY, ((a + b < a) | (total < a + b)).to(U32))
    return total.to(type)


@defines("add", "sub", "addc", "subc", floating=False)
def add(op: Instruction) -> None:
    op.write(_sum(op, *op.sources(op.bits_type())))


@defines("mul24", "mad24", floating=False)
def multiply_24_bits(op: Instruction) -> None:
    type = op.bits_type()
    a, b = ((op.read(operand, type) << 8 >> 8).to(S64) for operand in (1, 2))
    product = (a * b >> (16 if op.require("lo", "hi") == "hi" else 0)).to(type)
    op.write(_sum(op, product, op.read(3, type)) if op.name == "mad24" else product)


@defines("dp2a", floating=False)
def dot_product_of_halves_and_bytes(op: Instruction) -> None:
    a, b, total = op.sources(S32)
    b = b >> 16 if op.require("lo", "hi") == "hi" else b
    left, right = Type(op.bits_type(0).kind, 16), Type(op.bits_type(1).kind, 8)
    for i in range(2):
        total = total + (a >> 16 * i).to(left).to(S32) * (b >> 8 * i).to(right).to(S32)
    op.write(total)


@defines("mul", "mad", "madc", floating=False)
def multiply(op: Instruction) -> None:
    type, half = op.bits_type(), op.require("lo", "hi", "wide")
    a, b = op.read(1, type), op.read(2, type)
    product = a * b if half == "lo" else a.to(type.doubled) * b.to(type.doubled)
    if half == "hi":
        product = (product >> type.bits).to(type)
    op.write(product if op.name == "mul" else _sum(op, product, op.read(3, product.type)))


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
