"""Loads and stores. Every address is checked against the region table before the host is touched."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from mutkern.device.simulator import layout
from mutkern.device.simulator.instruction import Instruction, defines
from mutkern.device.simulator.lanes import PRED, S64, U32, U64, WARP, Lanes, Type, broadcast, intrinsic

_WINDOWS = {
    "shared": layout.SHARED,
    "shared::cta": layout.SHARED,
    "local": layout.LOCAL,
    "param": layout.PARAMETERS,
    "param::entry": layout.PARAMETERS,
}
_ABSOLUTE = ("global", "const")
# One warp runs at a time and there is no cache, so none of these changes what an access does.
_ORDERING = ("weak", "volatile", "relaxed", "acquire", "release", "cta", "gpu", "sys", "nc")
_CACHING = ("ca", "cg", "cs", "lu", "cv", "wb", "wt", "L2::64B", "L2::128B", "L2::256B", "L2::cache_hint")
_EVICTION = ("L1::no_allocate", *(f"L1::evict_{when}" for when in ("normal", "unchanged", "first", "last")))

# Given the lanes that may go ahead, and their host addresses.
Access = Callable[[Lanes, Lanes], None]


def gather(addresses: Lanes, type: Type, lanes: Lanes) -> Lanes:
    builder = addresses.builder
    arguments = [_pointers(addresses, type), U32.element(1), lanes.value, ir.Constant(type.vector, None)]
    return Lanes(
        builder, type, intrinsic(builder, f"llvm.masked.gather.{type.suffix}.v32p0", type.vector, arguments)
    )


def _load(op: Instruction, addresses: Lanes, type: Type, lanes: Lanes) -> Lanes:
    """A gather is slow on the host, so the two commonest patterns avoid it: one address, and a row."""
    builder = op.builder
    result = builder.alloca(type.vector)
    first = builder.extract_element(addresses.value, builder.cttz(lanes.ballot(), ir.IntType(1)(0)))
    distances = addresses - broadcast(builder, addresses.type, first)
    with builder.if_else((lanes & distances.compare("!=", 0)).any()) as (differ, same):
        with same:
            value = builder.load(builder.inttoptr(first, type.element.as_pointer()), align=1)
            builder.store(broadcast(builder, type, value).value, result)
        with differ:
            in_row = lanes & distances.equals((op.lane * (type.bits // 8)).to(addresses.type))
            with builder.if_else((~in_row).any()) as (scattered, whole_row):
                with whole_row:
                    builder.store(
                        builder.load(builder.inttoptr(first, type.vector.as_pointer()), align=1), result
                    )
                with scattered:
                    builder.store(gather(addresses, type, lanes).value, result)
    return Lanes(builder, type, builder.load(result))


def _scatter(addresses: Lanes, value: Lanes, lanes: Lanes) -> None:
    arguments = [value.value, _pointers(addresses, value.type), U32.element(1), lanes.value]
    intrinsic(value.builder, f"llvm.masked.scatter.{value.type.suffix}.v32p0", ir.VoidType(), arguments)


def _pointers(addresses: Lanes, type: Type) -> Any:
    return addresses.builder.inttoptr(addresses.value, ir.VectorType(type.element.as_pointer(), WARP))


@defines("ld", "ldu")
def load(op: Instruction) -> None:
    type, count = op.bits_type(), _vector_length(op, 0)

    def access(lanes: Lanes, host: Lanes) -> None:
        for i in range(count):
            op.write(_load(op, host + i * type.bits // 8, type, lanes), i, lanes)

    _checked_access(op, 1, count * type.bits // 8, access, writes=False)


@defines("st")
def store(op: Instruction) -> None:
    type, count = op.bits_type(), _vector_length(op, 1)

    def access(lanes: Lanes, host: Lanes) -> None:
        for i in range(count):
            _scatter(host + i * type.bits // 8, op.read(1, type, i), lanes)

    _checked_access(op, 0, count * type.bits // 8, access, writes=True)


@defines("cvta", floating=False)
def convert_address(op: Instruction) -> None:
    window = _WINDOWS.get(op.require(*_WINDOWS, *_ABSOLUTE), 0) << layout.REGION_BITS
    (address,) = op.sources(op.bits_type())
    op.write(address - window if op.take("to") else address + window)


@defines("membar", "fence", "nanosleep", "prefetch")
def no_effect(op: Instruction) -> None:
    op.modifiers.clear()


@defines("trap")
def trap(op: Instruction) -> None:
    op.fail_if(op.active.any(), layout.TRAPPED)


def _vector_length(op: Instruction, operand: int) -> int:
    length = int((op.take("v2", "v4") or "v1")[1])
    if length != op.part_count(operand):
        raise op.unsupported()
    return length


def _checked_access(op: Instruction, operand: int, width: int, access: Access, *, writes: bool) -> None:
    builder = op.builder
    while op.take(*_ORDERING, *_CACHING, *_EVICTION):
        pass
    address = op.read(operand, U64, 0) + op.read(operand, U64, 1)
    op.fail_if((op.active & (address & width - 1).compare("!=", 0)).any(), layout.MISALIGNED)
    if (window := _WINDOWS.get(op.take(*_WINDOWS, *_ABSOLUTE) or "")) is not None:
        _access_region(op, U64.element(window), address.to(U32).to(S64), op.active, width, access, writes)
        return

    # Lanes nearly always point into one region. If not, each region gets a pass of the loop.
    regions = address + (1 << layout.REGION_BITS - 1) >> layout.REGION_BITS
    op.fail_if((op.active & (regions >= layout.MAX_REGIONS)).any(), layout.ILLEGAL_ADDRESS)
    offsets = (address - (regions << layout.REGION_BITS)).to(S64)
    before, loop, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    all_active = op.active.ballot()
    builder.branch(loop)
    builder.position_at_end(loop)
    waiting = builder.phi(U32.element)
    region = builder.extract_element(regions.value, builder.cttz(waiting, ir.IntType(1)(0)))
    remaining = Lanes(builder, PRED, builder.bitcast(waiting, PRED.vector))
    lanes = remaining & regions.equals(broadcast(builder, U64, region))
    _access_region(op, region, offsets, lanes, width, access, writes)
    remaining = remaining & ~lanes
    waiting.add_incoming(all_active, before)
    waiting.add_incoming(remaining.ballot(), builder.block)
    builder.cbranch(remaining.any(), loop, after)
    builder.position_at_end(after)


def _access_region(
    op: Instruction, region: Any, offsets: Lanes, lanes: Lanes, width: int, access: Access, writes: bool
) -> None:
    builder = op.builder
    row = builder.gep(op.regions, [builder.mul(region, U64.element(layout.REGION_COLUMNS))])

    def column(index: int) -> Lanes:
        return broadcast(builder, S64, builder.load(builder.gep(row, [U32.element(index)])))

    def outside(low: int, high: int) -> Any:
        return (lanes & ((offsets < column(low)) | (offsets > column(high) - width))).any()

    def flag(bits: int) -> None:
        flags = builder.gep(row, [U32.element(layout.FLAGS)])
        builder.store(builder.or_(builder.load(flags), U64.element(bits)), flags)

    with builder.if_then(outside(layout.BEGIN, layout.END), likely=False):
        op.fail_if(outside(layout.LOW, layout.HIGH), layout.ILLEGAL_ADDRESS)
        flag(layout.STRAY_WRITE if writes else layout.STRAY_READ)
    if writes:
        flag(layout.WRITTEN)
    host = column(layout.HOST) + offsets
    if not isinstance(region, ir.Constant) or region.constant == layout.LOCAL:
        host = host + op.lane.to(S64) * (column(layout.LANE_STRIDE) & 0xFFFFFFFF)
    access(lanes, host)
