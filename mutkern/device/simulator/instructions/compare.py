"""Comparison and selection."""

import math

from mutkern.device.simulator.formats import FORMATS
from mutkern.device.simulator.instruction import INTEGER_TYPES, Instruction, defines
from mutkern.device.simulator.instructions.integer import OPERATIONS
from mutkern.device.simulator.lanes import PRED, Lanes, where

_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_UNSIGNED_RELATIONS = {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}


def _compare(op: Instruction) -> Lanes:
    a, b = op.read(1, op.bits_type()), op.read(2, op.bits_type())
    if op.types[0] in INTEGER_TYPES:
        relations = _RELATIONS | _UNSIGNED_RELATIONS
        return a.compare(relations[op.require(*relations)], b)
    if (format := FORMATS.get(op.types[0])) is None:
        raise op.unsupported()
    a, b = format.decode(a), format.decode(b)
    if op.take("ftz"):
        a, b = format.flush(a), format.flush(b)
    unordered = a.is_nan() | b.is_nan()
    relation = op.require(*_RELATIONS, *(f"{name}u" for name in _RELATIONS), "num", "nan")
    if relation in ("num", "nan"):
        return unordered if relation == "nan" else ~unordered
    holds = a.compare(_RELATIONS[relation[:2]], b)
    return holds | unordered if relation.endswith("u") else holds


@defines("setp")
def set_predicate(op: Instruction) -> None:
    """Compares two values. With `p|q` as the destination, q receives the opposite result."""
    holds = _compare(op)
    results = [holds, ~holds][: op.part_count(0)]
    if combine := op.take("and", "or", "xor"):
        c = op.read(3, PRED)
        results = [OPERATIONS[combine](r, c) for r in results]
    for part, result in enumerate(results):
        op.write(result, part)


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
