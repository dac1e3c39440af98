"""A value in all 32 lanes of a warp. Operating on one emits LLVM vector code."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from llvmlite import ir

WARP = 32


@dataclass(frozen=True)
class Type:
    """A PTX type, such as u32 or f64."""

    kind: str  # s: signed; u: unsigned, or just bits; f: floating point
    bits: int

    @property
    def element(self) -> Any:
        if self.kind == "f":
            return ir.FloatType() if self.bits == 32 else ir.DoubleType()
        return ir.IntType(self.bits)

    @property
    def vector(self) -> Any:
        return ir.VectorType(self.element, WARP)

    @property
    def suffix(self) -> str:
        """The name of the vector type in the names of LLVM intrinsics."""
        return f"v{WARP}{'f' if self.kind == 'f' else 'i'}{self.bits}"

    @property
    def unsigned(self) -> Type:
        return Type("u", self.bits)

    @property
    def doubled(self) -> Type:
        return Type(self.kind, 2 * self.bits)

    @property
    def limits(self) -> tuple[int, int]:
        lowest = -(1 << self.bits - 1) if self.kind == "s" else 0
        return lowest, lowest + (1 << self.bits) - 1


PRED = Type("u", 1)
U16, U32, U64 = Type("u", 16), Type("u", 32), Type("u", 64)
S32, S64 = Type("s", 32), Type("s", 64)
F32, F64 = Type("f", 32), Type("f", 64)

Operand: TypeAlias = "Lanes | int | float"


def intrinsic(builder: Any, name: str, result: Any, arguments: list[Any]) -> Any:
    function = builder.module.globals.get(name)
    if function is None:
        function = ir.Function(builder.module, ir.FunctionType(result, [a.type for a in arguments]), name)
    return builder.call(function, arguments)


@dataclass(frozen=True)
class _Splat:
    """A constant that is the same in every lane. llvmlite's own constant would write out all 32 values."""

    type: Any
    text: str

    def get_reference(self) -> str:
        return f"splat ({self.type.element} {self.text})"


def constant(builder: Any, type: Type, number: int | float) -> Lanes:
    if type.kind == "f":
        if type.bits == 32:
            (number,) = struct.unpack("f", struct.pack("f", number))
        text = f"0x{struct.pack('>d', number).hex()}"
    else:
        text = str(int(number) % (1 << type.bits))
    return Lanes(builder, type, _Splat(type.vector, text))


def broadcast(builder: Any, type: Type, scalar: Any) -> Lanes:
    first = builder.insert_element(ir.Constant(type.vector, ir.Undefined), scalar, U32.element(0))
    return Lanes(builder, type, builder.shuffle_vector(first, first, ir.Constant(U32.vector, [0] * WARP)))


def picked(builder: Any, first: Any, second: Any, places: Sequence[int]) -> Any:
    """A vector of some elements of two others, which are counted as if they were joined."""
    indices = ir.Constant(ir.VectorType(U32.element, len(places)), list(places))
    return builder.shuffle_vector(first, second, indices)


def where(condition: Lanes, chosen: Operand, otherwise: Operand) -> Lanes:
    model = chosen if isinstance(chosen, Lanes) else otherwise
    assert isinstance(model, Lanes), "one of the two values must give the type"
    return model.wrap(
        model.builder.select(condition.value, model.like(chosen).value, model.like(otherwise).value)
    )


def _operator(unsigned: str, signed: str = "", floating: str = "") -> Callable[[Lanes, Operand], Lanes]:
    """Makes a method of `Lanes` from the names of llvmlite's instruction for each kind of type."""
    names = {"u": unsigned, "s": signed or unsigned, "f": floating}
    return lambda a, b: a.wrap(getattr(a.builder, names[a.type.kind])(a.value, a.like(b).value))


def _comparison(relation: str) -> Callable[[Lanes, Operand], Lanes]:
    return lambda a, b: a.compare(relation, b)


@dataclass(frozen=True, eq=False)
class Lanes:
    """A vector with one value for each lane.

    Integers wrap around, and a Python number takes the type of the other operand. As in LLVM, a shift by the
    width or more and a division by zero are undefined, so callers must rule them out.
    """

    builder: Any
    type: Type
    value: Any

    def wrap(self, value: Any) -> Lanes:
        return Lanes(self.builder, self.type, value)

    def like(self, other: Operand) -> Lanes:
        return other if isinstance(other, Lanes) else constant(self.builder, self.type, other)

    __add__ = _operator("add", floating="fadd")
    __sub__ = _operator("sub", floating="fsub")
    __mul__ = _operator("mul", floating="fmul")
    __truediv__ = _operator("udiv", "sdiv", "fdiv")  # an integer quotient is rounded towards zero, as in C
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr", "ashr")
    __lt__, __le__, __gt__, __ge__, equals = map(_comparison, ("<", "<=", ">", ">=", "=="))

    def __invert__(self) -> Lanes:
        return self ^ -1

    def __neg__(self) -> Lanes:
        return self.wrap(self.builder.fneg(self.value)) if self.type.kind == "f" else self.like(0) - self

    def __abs__(self) -> Lanes:
        return self.call("fabs") if self.type.kind == "f" else where(self < 0, -self, self)

    def compare(self, relation: str, other: Operand) -> Lanes:
        """Compares lane by lane. The result is false where either side is NaN, even for `!=`."""
        name = {"u": "icmp_unsigned", "s": "icmp_signed", "f": "fcmp_ordered"}[self.type.kind]
        return Lanes(
            self.builder, PRED, getattr(self.builder, name)(relation, self.value, self.like(other).value)
        )

    def is_nan(self) -> Lanes:
        return ~self.equals(self)

    def at_most(self, limit: Operand) -> Lanes:
        return where(self > limit, limit, self)

    def at_least(self, limit: Operand) -> Lanes:
        return where(self < limit, limit, self)

    def call(self, name: str, *others: Operand) -> Lanes:
        """Calls an LLVM intrinsic whose arguments and result all have this type, such as fma or floor."""
        arguments = [self.value, *(self.like(other).value for other in others)]
        return self.wrap(
            intrinsic(self.builder, f"llvm.{name}.{self.type.suffix}", self.type.vector, arguments)
        )

    def view(self, type: Type) -> Lanes:
        """Reinterprets the bits as another type."""
        return Lanes(self.builder, type, self.builder.bitcast(self.value, type.vector))

    def to(self, type: Type) -> Lanes:
        """Converts to another type. A float is rounded to nearest, and an integer truncated or saturated."""
        source = self.type
        if source.kind == "f" and type.kind != "f":
            name = f"llvm.fpto{type.kind}i.sat.{type.suffix}.{source.suffix}"
            return Lanes(self.builder, type, intrinsic(self.builder, name, type.vector, [self.value]))
        if source.kind != "f" and type.kind == "f":
            name = f"{source.kind}itofp"
        elif source.bits == type.bits:
            return Lanes(self.builder, type, self.value)
        elif source.kind == "f":
            name = "fpext" if type.bits > source.bits else "fptrunc"
        else:
            name = "trunc" if type.bits < source.bits else "sext" if source.kind == "s" else "zext"
        return Lanes(self.builder, type, getattr(self.builder, name)(self.value, type.vector))

    def from_lanes(self, sources: Sequence[int]) -> Lanes:
        """Each lane takes the value of the one that is listed for it."""
        return self.wrap(picked(self.builder, self.value, self.value, sources))

    def permuted(self, sources: Lanes) -> Lanes:
        """The same for lanes that are known only at run time. LLVM finds a CPU's permutation of 16 words."""
        builder, half = self.builder, WARP // 2

        def halves(vector: Any) -> list[Any]:
            return [picked(builder, vector, vector, range(start, start + half)) for start in (0, half)]

        def from_half(values: Any) -> Lanes:
            parts = []
            for places in halves((sources & half - 1).value):
                part = ir.Constant(values.type, ir.Undefined)
                for lane in map(U32.element, range(half)):
                    value = builder.extract_element(values, builder.extract_element(places, lane))
                    part = builder.insert_element(part, value, lane)
                parts.append(part)
            return self.wrap(picked(builder, parts[0], parts[1], range(WARP)))

        return where(sources < half, *map(from_half, halves(self.value)))

    def ballot(self) -> Any:
        """Packs a predicate into one 32-bit scalar, with one bit for each lane."""
        return self.builder.bitcast(self.value, U32.element)

    def any(self) -> Any:
        return self.builder.icmp_unsigned("!=", self.ballot(), U32.element(0))


def with_rounding(mode: str, compute: Callable[..., Lanes], *values: Lanes) -> Lanes:
    """Computes with the host's rounding mode set to "rn", "rz", "rp" or "rm"."""
    builder = values[0].builder

    def switch(mode: str, values: Sequence[Lanes]) -> list[Lanes]:
        # LLVM takes arithmetic to be independent of the mode. Passing through memory keeps it in place.
        places = [builder.alloca(value.type.vector) for value in values]
        barrier = ir.FunctionType(ir.VoidType(), [place.type for place in places])
        for value, place in zip(values, places, strict=True):
            builder.store(value.value, place)
        builder.asm(barrier, "", "r," * len(places) + "~{memory}", places, side_effect=True)
        code = U32.element(("rz", "rn", "rp", "rm").index(mode))
        intrinsic(builder, "llvm.set.rounding", ir.VoidType(), [code])
        builder.asm(barrier, "", "r," * len(places) + "~{memory}", places, side_effect=True)
        return [value.wrap(builder.load(place)) for value, place in zip(values, places, strict=True)]

    return switch("rn", [compute(*switch(mode, values))])[0]


def from_ballot(builder: Any, word: Any) -> Lanes:
    """Makes a predicate from a 32-bit scalar that has one bit for each lane."""
    return Lanes(builder, PRED, builder.bitcast(word, PRED.vector))


def first_lane(builder: Any, ballot: Any) -> Any:
    """The number of the lowest lane whose bit is set, or 32 if there is none."""
    return builder.cttz(ballot, ir.IntType(1)(0))


def loop_over_lanes(lanes: Lanes, body: Callable[[Any], Any]) -> None:
    """Emits a loop that runs at least once, and until no lane is left.

    `body` emits one pass. It takes the ballot of the lanes that are left, and returns the ballot of those
    that are left after the pass.
    """
    builder, everyone = lanes.builder, lanes.ballot()
    before, loop, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(loop)
    builder.position_at_end(loop)
    waiting = builder.phi(U32.element)
    remaining = body(waiting)
    waiting.add_incoming(everyone, before)
    waiting.add_incoming(remaining, builder.block)
    builder.cbranch(builder.icmp_unsigned("!=", remaining, U32.element(0)), loop, after)
    builder.position_at_end(after)
