"""Comparison and selection."""

import functools
import math
import operator

from mutkern.device.simulator.formats import FORMATS
from mutkern.device.simulator.instruction import INTEGER_TYPES, Instruction, defines
from mutkern.device.simulator.instructions.integer import OPERATIONS
from mutkern.device.simulator.lanes import F32, PRED, S32, U32, Lanes, where

RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_UNSIGNED_RELATIONS = {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}


def _compare(op: Instruction) -> list[Lanes]:
    """Compares the sources, which have the opcode's last type. A packed pair gives a result for each half."""
    type = op.bits_type(len(op.types) - 1)
    left, right = op.read(1, type), op.read(2, type)
    if op.types[-1] in INTEGER_TYPES:
        relations = RELATIONS | _UNSIGNED_RELATIONS
        return [left.compare(relations[op.require(*relations)], right)]
    format, flushes = FORMATS[op.types[-1].removesuffix("x2")], op.take("ftz")
    relation = op.require(*RELATIONS, *(f"{name}u" for name in RELATIONS), "num", "nan")

    def compare(shift: int) -> Lanes:
        a, b = (format.decode((x >> shift).to(format.storage)) for x in (left, right))
        a, b = (format.flush(a), format.flush(b)) if flushes else (a, b)
        unordered = a.is_nan() | b.is_nan()
        if relation in ("num", "nan"):
            return unordered if relation == "nan" else ~unordered
        holds = a.compare(RELATIONS[relation[:2]], b)
        return holds | unordered if relation.endswith("u") else holds

    return [compare(shift) for shift in range(0, type.bits, format.storage.bits)]


def _combined(op: Instruction, results: list[Lanes]) -> list[Lanes]:
    combine = op.take("and", "or", "xor")
    return [OPERATIONS[combine](result, op.read(3, PRED)) for result in results] if combine else results


@defines("setp")
def set_predicate(op: Instruction) -> None:
    """With `p|q` as the destination, q receives the opposite result, or that of the upper halves."""
    results = _compare(op)
    for part, result in enumerate(_combined(op, [*results, ~results[0]][: op.part_count(0)])):
        op.write(result, part)


@defines("set")
def set_value(op: Instruction) -> None:
    """Gives 1.0 or all ones where the comparison holds, and zero elsewhere."""
    results = _combined(op, _compare(op))
    bits = op.bits_type().bits // len(results)
    true = 2**bits - 1 if op.types[0] in INTEGER_TYPES else op.format.bias << op.format.fraction_bits
    op.write(functools.reduce(operator.or_, (r.to(U32) * (true << bits * i) for i, r in enumerate(results))))


@defines("slct")
def select_by_sign(op: Instruction) -> None:
    selector = op.read(3, S32).view(F32) if op.types[-1] == "f32" else op.read(3, S32)
    selector = FORMATS["f32"].flush(selector) if op.take("ftz") else selector
    op.write(where(selector >= 0, op.read(1, op.bits_type()), op.read(2, op.bits_type())))


@defines("selp")
def select(op: Instruction) -> None:
    op.write(where(op.read(3, PRED), op.read(1, op.bits_type()), op.read(2, op.bits_type())))


@defines("testp", integer=False)
def classify(op: Instruction) -> None:
    format = FORMATS[op.types[0]]
    size = abs(format.decode(op.read(1, format.storage)))
    subnormal = (size > 0.0) & (size < format.smallest_normal)
    classes = {
        "finite": size < math.inf,
        "infinite": size.equals(math.inf),
        "number": ~size.is_nan(),
        "notanumber": size.is_nan(),
        "normal": (size < math.inf) & ~subnormal,  # PTX counts zero as normal
        "subnormal": subnormal,
    }
    op.write(classes[op.require(*classes)])
