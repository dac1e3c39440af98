"""cvt: conversions between integer and floating-point types."""

from mutkern.device.simulator.formats import DOUBLE, FORMATS, ROUNDERS, SINGLE, TENSOR_FLOAT, sum_for_rounding
from mutkern.device.simulator.instruction import INTEGER_TYPES, Instruction, defines
from mutkern.device.simulator.instructions.floating import saturate
from mutkern.device.simulator.lanes import F64, S32, U32, Lanes, Type, where, with_rounding


@defines("cvt")
def convert(op: Instruction) -> None:
    if op.take("pack"):
        op.write(_pack_integers(op))
        return
    if len(op.types) != 2:
        raise op.unsupported()
    target, source = op.types
    if target in INTEGER_TYPES and source in INTEGER_TYPES:
        op.write(_integer_to_integer(op))
        return
    flushes = op.take("ftz") is not None
    if source.endswith("x2"):
        format, pair = FORMATS[source[:-2]], op.read(1, op.bits_type(1))
        values = [
            format.decode((pair >> shift).to(format.storage)).to(F64) for shift in (format.storage.bits, 0)
        ]
    else:
        values = [_read_number(op, operand, flushes) for operand in range(1, op.operand_count)]
    if to_integer := op.take("rni", "rzi", "rmi", "rpi"):
        values = [value.call(ROUNDERS[to_integer[:2]]) for value in values]
    if target in INTEGER_TYPES:
        op.take("sat")  # implied
        op.write(_float_to_integer(values[0], INTEGER_TYPES[target], source))
    else:
        op.write(_to_floats(op, values, flushes))


def _pack_integers(op: Instruction) -> Lanes:
    """Saturates two integers, and shifts them into the third operand from below."""
    op.require("sat")
    type = op.bits_type()
    low, high = type.limits
    a, b = (op.read(operand, S32).at_least(low).at_most(high) & high - low for operand in (1, 2))
    return a << type.bits | b | (op.read(3, S32) << 2 * type.bits if type.bits < 16 else 0)


def _integer_to_integer(op: Instruction) -> Lanes:
    target, value = op.bits_type(0), op.read(1, op.bits_type(1))
    if op.take("sat"):
        (low, high), (lowest, highest) = target.limits, value.type.limits
        value = value.at_least(max(low, lowest)).at_most(min(high, highest))
    return value.to(target)


def _read_number(op: Instruction, operand: int, flushes: bool) -> Lanes:
    """Reads an operand as a float64 that rounds to the target type as the exact value would."""
    bits = op.read(operand, op.bits_type(1))
    if format := FORMATS.get(op.types[1]):
        value = format.decode(bits)
        return (format.flush(value) if flushes and format == SINGLE else value).to(F64)
    if op.types[0] == "f64" and (mode := op.take("rz", "rm", "rp")):
        halves = (bits >> 32 if bits.type.bits == 64 else bits.like(0)).to(F64) * 2.0**32
        low = bits.to(U32).to(F64) if bits.type.bits == 64 else bits.to(F64)
        return where(bits.equals(0), 0.0, with_rounding(mode, Lanes.__add__, halves, low))
    if bits.type.bits < 64 or op.types[0] == "f64":
        return bits.to(F64)
    return sum_for_rounding((bits >> 32).to(F64) * 2.0**32, bits.to(U32).to(F64), "rn")


def _float_to_integer(value: Lanes, target: Type, source: str) -> Lanes:
    # NaN gives zero, except that it gives the top bit alone when either type is 64 bits wide.
    from_nan = 1 << target.bits - 1 if target.bits == 64 or source == "f64" else 0
    return where(value.is_nan(), from_nan, value.to(target))


def _to_floats(op: Instruction, values: list[Lanes], flushes: bool) -> Lanes:
    """Rounds and packs the results. For an x2 target, the first source goes to the upper half."""
    format, packed = op.format, op.bits_type(0)
    mode = op.take(*ROUNDERS) or "rn"
    saturates, relu, stays_finite = op.take("sat"), op.take("relu"), op.take("satfinite")
    result = None
    for value in values:
        value = value if format == DOUBLE else format.round(value, mode)
        value = format.flush(value) if flushes and format == SINGLE else value
        value = saturate(value) if saturates else where(value <= 0.0, 0.0, value) if relu else value
        value = value.at_least(-format.largest).at_most(format.largest) if stays_finite else value
        bits = format.encode(value).to(packed)
        result = bits if result is None else result << format.storage.bits | bits
    assert result is not None
    return result & ~0x1FFF if format == TENSOR_FLOAT else result
