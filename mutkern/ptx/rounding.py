"""Finds the low-precision roundings inside a kernel, as opposed to the one that ends it.

A kernel that loads bfloat16, computes in float32 and rounds once to store is as exact as its output can be.
One that rounds a value and then goes on computing with it has bfloat16 arithmetic.
"""

import functools
import re

from mutkern.ptx.syntax import IDENTIFIER, is_instruction, parse, split_instruction

# 8-bit floats count as bfloat16: no policy is coarser.
_LOW_PRECISION = {"bf16": 2.0**-7, "e4m3": 2.0**-7, "e5m2": 2.0**-7, "f16": 2.0**-10, "tf32": 2.0**-10}
_TYPE = re.compile(r"\.(bf16|tf32|e4m3|e5m2|[fsub]\d+)(?:x2)?\b")
_ARITHMETIC = re.compile(
    r"(add|sub|mul|fma|mad|div|rcp|r?sqrt|ex2|lg2|tanh|sin|cos|cvt|mma|wgmma|wmma|atom|red)\."
)
_SHARED = "shared memory"


@functools.cache
def arithmetic_epsilon(ptx: str) -> float:
    """Returns the epsilon of the coarsest format that the kernel computes in."""
    statements = [s for function in parse(ptx).functions for s in function.body or ()]
    instructions = [split_instruction(s)[1:] for s in statements if is_instruction(s)]
    coarsest = 2.0**-23 if ".f32" in ptx or ".f64" not in ptx else 2.0**-52
    rounded: dict[str, float] = {}  # the registers that hold a rounded value, with its epsilon
    for opcode, operands in instructions * 2:  # twice, for the registers that a loop carries round
        if opcode == "ret":  # what goes through shared memory on its way out is not an operand
            rounded.pop(_SHARED, None)
        types = _TYPE.findall(opcode)
        first = re.match(r"\{[^}]*\}|[^,]*", operands)[0]  # type: ignore[index]
        targets, sources = IDENTIFIER.findall(first), IDENTIFIER.findall(operands[len(first) :])
        if opcode.startswith(("st.", "stmatrix")):
            targets = [_SHARED] if ".shared" in opcode else []
        elif ".shared" in opcode or opcode.startswith("wgmma"):
            sources.append(_SHARED)
        epsilon = max((rounded.get(name, 0.0) for name in sources), default=0.0)
        if _ARITHMETIC.match(opcode) and any(kind[0] in "fte" or kind == "bf16" for kind in types):
            result = _LOW_PRECISION.get(types[0], 0.0)
            # These round again and again within one instruction, or round their operands.
            is_repeated = opcode.startswith(("atom", "red", "mma", "wgmma", "wmma"))
            coarsest = max(coarsest, epsilon, result * is_repeated, 2.0**-10 * ("tf32" in types))
            epsilon = result
        if epsilon:
            rounded |= {name: max(epsilon, rounded.get(name, 0.0)) for name in targets}
    return coarsest


def rounds_to_integers(ptx: str) -> bool:
    """Tells whether the kernel converts any real number to an integer."""
    return bool(re.search(r"\bcvt(\.\w+)*\.[su]\d+\.b?f\d+\b", ptx))
