"""Floating-point formats, and exact rounding into them in every mode."""

import math
from dataclasses import dataclass

from mutkern.device.simulator.lanes import F32, F64, S64, U32, U64, Lanes, Type, where

ROUNDERS = {"rn": "roundeven", "rna": "round", "rz": "trunc", "rm": "floor", "rp": "ceil"}


@dataclass(frozen=True)
class Format:
    """A floating-point format. Its values are computed as float32 or float64, and stored as `storage`."""

    exponent_bits: int
    fraction_bits: int
    storage: Type

    @property
    def bias(self) -> int:
        return (1 << self.exponent_bits - 1) - 1

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def largest(self) -> float:
        return (2 - 2.0**-self.fraction_bits) * 2.0**self.bias

    def decode(self, bits: Lanes) -> Lanes:
        if self.storage.bits >= 32:
            return bits.view(Type("f", self.storage.bits))
        word = bits.to(U32)
        if self.exponent_bits == 8:
            return (word << 16).view(F32)
        # Moving the fields into a float32's place leaves only the bias wrong, for subnormals too.
        fields = (word & 0x7FFF) << 13
        finite = (fields.view(F32) * 2.0 ** (127 - self.bias)).view(U32)
        return (where((word & 0x7FFF) >= 0x7C00, fields | 0x7F800000, finite) | (word & 0x8000) << 16).view(
            F32
        )

    def encode(self, value: Lanes) -> Lanes:
        """The bits of a value that the format holds exactly. Below 64 bits, a GPU has only one NaN."""
        if self.storage.bits == 64:
            return value.to(F64).view(U64)
        single = value.to(F32)
        word = single.view(U32)
        if self.exponent_bits != 8:
            rebiased = (abs(single) * 2.0 ** (self.bias - 127)).view(U32) >> 13
            word = (rebiased.at_most(0x7C00) << 16) | (word & 0x80000000)
        word = where(value.is_nan(), 0x7FFFFFFF, word)
        return (word >> 32 - self.storage.bits).to(self.storage)

    def flush(self, value: Lanes) -> Lanes:
        """Replaces each subnormal value by a zero of the same sign."""
        return where(abs(value) < self.smallest_normal, value * 0.0, value)

    def power_of_two(self, value: Lanes) -> Lanes:
        """Two to the power of the exponent with which this format would store a float64 value."""
        return (value.view(U64) & 0x7FF << 52).view(F64).at_least(self.smallest_normal)

    def round(self, value: Lanes, mode: str) -> Lanes:
        """Rounds a value to this format, and returns it as a float64."""
        if self == SINGLE and mode == "rn":
            return value.to(F32).to(F64)
        value = value.to(F64)
        power = self.power_of_two(value)
        spacing = power.at_most(2.0 ** (self.bias + 1)) * 2.0**-self.fraction_bits
        rounded = (value / spacing).call(ROUNDERS[mode]) * spacing
        finite = abs(value) < math.inf
        above = self.largest if mode in ("rz", "rm") else math.inf
        below = -self.largest if mode in ("rz", "rp") else -math.inf
        rounded = where(finite & (rounded > self.largest), above, rounded)
        return where(finite & (rounded < -self.largest), below, rounded)


@dataclass(frozen=True)
class _Fp8Format(Format):
    """An 8-bit format. It is an fp16 without its low bits. e4m3 also has another bias and no infinity."""

    @property
    def largest(self) -> float:
        return 448.0 if self.exponent_bits == 4 else 57344.0

    def decode(self, bits: Lanes) -> Lanes:
        word = bits.to(HALF.storage)
        if self.exponent_bits == 5:
            return HALF.decode(word << 8)
        size = where((word & 0x7F).equals(0x7F), 0x7FFF, (word & 0x7F) << 7)
        return HALF.decode(size | (word & 0x80) << 8) * 256.0

    def encode(self, value: Lanes) -> Lanes:
        if self.exponent_bits == 5:
            return (HALF.encode(value) >> 8).to(self.storage)
        word = HALF.encode(value * 2.0**-8)
        return (word >> 7 & 0x7F | word >> 8 & 0x80).to(self.storage)


HALF = Format(5, 10, Type("u", 16))
BFLOAT = Format(8, 7, Type("u", 16))
TENSOR_FLOAT = Format(8, 10, U32)
SINGLE = Format(8, 23, U32)
DOUBLE = Format(11, 52, U64)
FORMATS = {"f16": HALF, "bf16": BFLOAT, "tf32": TENSOR_FLOAT, "f32": SINGLE, "f64": DOUBLE}
FORMATS |= {"e4m3": _Fp8Format(4, 3, Type("u", 8)), "e5m2": _Fp8Format(5, 2, Type("u", 8))}


def sum_for_rounding(a: Lanes, b: Lanes, mode: str) -> Lanes:
    """Computes a + b in float64, so that rounding it to a smaller format equals rounding the exact sum.

    This is rounding to odd: an inexact sum moves to its neighbour with an odd last bit, which never looks
    like a tie.
    """
    total = a + b
    b_part = total - a
    error = (a - (total - b_part)) + (b - b_part)
    bits = total.view(S64)
    inexact = error.compare("!=", 0.0) & (bits & 1).equals(0)
    outward = (error.view(S64) ^ bits) >= 0
    total = where(inexact, bits + where(outward, bits.like(1), -1), bits).view(F64)
    if mode == "rm":  # rounding down, terms that cancel give -0
        total = where(total.equals(0.0), -(-a - b), total)
    return total
