"""The SIMD video instructions, on the two halves or four bytes of a word, such as `__vadd4` compiles to."""

import functools
import operator
from collections.abc import Callable

from mutkern.device.simulator.instruction import Instruction, defines
from mutkern.device.simulator.instructions.compare import RELATIONS
from mutkern.device.simulator.lanes import S32, U32, Lanes, Type, where

_OPERATIONS: dict[str, Callable[[Lanes, Lanes], Lanes]] = {
    "vadd": operator.add,
    "vsub": operator.sub,
    "vavrg": lambda a, b: where(a + b >= 0, a + b + 1, a + b) >> 1,
    "vabsdiff": lambda a, b: abs(a - b),
    "vmin": Lanes.at_most,
    "vmax": Lanes.at_least,
}


@defines(*(f"{name}{count}" for name in (*_OPERATIONS, "vset") for count in (2, 4)), floating=False)
def apply_to_fields(op: Instruction) -> None:
    name, bits = op.name[:-1], 32 // int(op.name[-1])
    shifts = range(0, 32, bits)
    a, b = (
        [(op.read(operand, U32) >> shift).to(Type(type[0], bits)).to(S32) for shift in shifts]
        for operand, type in zip((1, 2), op.types[-2:], strict=True)
    )
    if name == "vset":
        relation = RELATIONS[op.require(*RELATIONS)]
        results = [x.compare(relation, y).to(S32) for x, y in zip(a, b, strict=True)]
    else:
        results = list(map(_OPERATIONS[name], a, b))
    if op.take("sat"):
        lowest, highest = Type(op.types[0][0], bits).limits
        results = [result.at_least(lowest).at_most(highest) for result in results]
    if op.take("add"):
        op.write(functools.reduce(operator.add, results, op.read(3, S32)))
    else:
        fields = ((result & 2**bits - 1) << shift for result, shift in zip(results, shifts, strict=True))
        op.write(functools.reduce(operator.or_, fields))
