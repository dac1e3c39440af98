"""Floating-point arithmetic, in every format, with rounding modes, .ftz and .sat.

An approximate instruction gives the correctly rounded result, a few ulp at most from a GPU's.
"""

import math
from collections.abc import Callable

from mutkern.device.simulator.formats import DOUBLE, SINGLE, sum_for_rounding
from mutkern.device.simulator.instruction import Instruction, defines
from mutkern.device.simulator.lanes import F64, U32, U64, Lanes, Type, where, with_rounding


def saturate(value: Lanes) -> Lanes:
    """Clamps to [0, 1]; NaN and -0 become +0."""
    return where(value > 0.0, value.at_most(1.0), 0.0)


def _elementwise(op: Instruction, compute: Callable[..., Lanes], *, mode: str | None = None) -> None:
    """Applies `compute`, to both halves of an x2 type. With `mode` it works in float64, then rounds."""
    format = op.format
    flushes, saturates, relu = op.take("ftz"), op.take("sat"), op.take("relu")
    directed = op.take("rz", "rm", "rp") if format == DOUBLE else None
    packed, width = op.bits_type(), format.storage.bits
    sources = op.sources(packed)
    result = sources[0].like(0)
    for shift in range(0, packed.bits, width):
        values = [format.decode((source >> shift).to(format.storage)) for source in sources]
        values = [format.flush(value) for value in values] if flushes else values
        if directed:
            value = with_rounding(directed, compute, *values)
        elif mode is None or format == DOUBLE:
            value = compute(*values)
        else:
            value = format.round(compute(*(value.to(F64) for value in values)), mode)
        value = format.flush(value) if flushes else value
        value = saturate(value) if saturates else where(value <= 0.0, 0.0, value) if relu else value
        result = result | format.encode(value).to(packed) << shift
    op.write(result)


def _rounding(op: Instruction) -> str | None:
    """The mode in which to round a float64 result, or None if the host's own arithmetic is the same."""
    if op.format == DOUBLE:
        op.take("rn")
        return None
    mode = op.take("rn", "rz", "rm", "rp") or "rn"
    return None if op.format == SINGLE and mode == "rn" else mode


@defines("add", "sub", integer=False)
def add(op: Instruction) -> None:
    mode = _rounding(op)

    def compute(a: Lanes, b: Lanes) -> Lanes:
        b = b if op.name == "add" else -b
        return sum_for_rounding(a, b, mode) if mode else a + b

    _elementwise(op, compute, mode=mode)


@defines("mul", integer=False)
def multiply(op: Instruction) -> None:
    _elementwise(op, lambda a, b: a * b, mode=_rounding(op))


@defines("fma", "mad", integer=False)
def fused_multiply_add(op: Instruction) -> None:
    mode = _rounding(op)
    _elementwise(
        op, lambda a, b, c: sum_for_rounding(a * b, c, mode) if mode else a.call("fma", b, c), mode=mode
    )


@defines("div", integer=False)
def divide(op: Instruction) -> None:
    if op.take("approx", "full") == "approx":
        # A product with the reciprocal, which is flushed to zero when the divisor is huge.
        _elementwise(op, lambda a, b: where(abs(b) > 2.0**126, a * (b.like(0.0) / b), a / b))
    else:
        _elementwise(op, lambda a, b: a / b, mode=_rounding(op))


@defines("rcp", "sqrt", integer=False)
def reciprocal_or_root(op: Instruction) -> None:
    op.take("approx")
    _elementwise(op, lambda a: a.like(1.0) / a if op.name == "rcp" else a.call("sqrt"), mode=_rounding(op))


def _exp2(x: Lanes) -> Lanes:
    """Computes 2^x to 1e-12 by a polynomial. The C library would be called once for each lane."""
    x = x.at_least(-200.0).at_most(200.0)
    whole = x.call("roundeven")
    terms, step = [x.like(math.log(2) ** power / math.factorial(power)) for power in range(11)], x - whole
    while len(terms) > 1:  # Estrin's scheme, whose products do not wait for each other
        pairs = zip(terms[::2], terms[1::2], strict=False)
        terms = [high.call("fmuladd", step, low) for low, high in pairs] + terms[len(terms) // 2 * 2 :]
        step = step * step
    (result,) = terms
    return result * ((whole + (2.0**52 + 1023)).view(U64) << 52).view(F64)  # the sum's low bits are integers


def _tanh(x: Lanes) -> Lanes:
    growth = _exp2(x * (2 / math.log(2)))
    return where(abs(x) < 2.0**-12, x, (growth - 1.0) / (growth + 1.0))


_APPROXIMATIONS: dict[str, Callable[[Lanes], Lanes]] = {
    "ex2": _exp2,
    "lg2": lambda x: x.call("log2"),
    "sin": lambda x: x.call("sin"),
    "cos": lambda x: x.call("cos"),
    "tanh": _tanh,
    "rsqrt": lambda x: x.like(1.0) / x.call("sqrt"),
}


@defines(*_APPROXIMATIONS, integer=False)
def approximate(op: Instruction) -> None:
    op.require("approx")
    function = _APPROXIMATIONS[op.name]
    if op.name in ("sin", "cos") and op.take("2pi"):
        _elementwise(op, lambda turns: function((turns - turns.call("trunc")) * math.tau), mode="rn")
    else:
        _elementwise(op, function, mode="rn")


@defines("abs", "neg", integer=False)
def sign(op: Instruction) -> None:
    _elementwise(op, abs if op.name == "abs" else lambda a: -a)


@defines("copysign", integer=False)
def copy_sign(op: Instruction) -> None:
    sign, magnitude = op.sources(op.bits_type())
    top = 1 << sign.type.bits - 1
    op.write(sign & top | magnitude & top - 1)


@defines("min", "max", integer=False)
def extreme(op: Instruction) -> None:
    propagates_nan = op.take("NaN")

    def pick(best: Lanes, *others: Lanes) -> Lanes:
        bits: Type = U64 if best.type == F64 else U32
        for other in others:
            a, b = best.view(bits), other.view(bits)
            tie = (a | b if op.name == "min" else a & b).view(best.type)  # -0 counts as below +0
            keeps = best < other if op.name == "min" else best > other
            keeps = keeps | (best.is_nan() if propagates_nan else other.is_nan())
            best = where(best.equals(other), tie, where(keeps, best, other))
        return best

    def pick_magnitude(a: Lanes, b: Lanes) -> Lanes:
        return (pick(abs(a), abs(b)).view(U32) | (a.view(U32) ^ b.view(U32)) & 1 << 31).view(a.type)

    _elementwise(op, pick_magnitude if op.take("xorsign") and op.require("abs") else pick)
