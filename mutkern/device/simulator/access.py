"""Checks every address against the region table before the host's memory is touched."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from mutkern.device.simulator import layout
from mutkern.device.simulator.access_log import log_accesses
from mutkern.device.simulator.instruction import Instruction
from mutkern.device.simulator.lanes import (
    S64,
    U32,
    U64,
    WARP,
    Lanes,
    Type,
    broadcast,
    first_lane,
    from_ballot,
    intrinsic,
    loop_over_lanes,
)

SPACE_REGIONS = {
    "shared": layout.SHARED,
    "shared::cta": layout.SHARED,
    "local": layout.LOCAL,
    "param": layout.PARAMETERS,
    "param::entry": layout.PARAMETERS,
}
ABSOLUTE_SPACES = ("global", "const")
# One warp runs at a time and there is no cache, so none of these changes what an access does.
_ORDERING = ("weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "cta", "gpu", "sys", "nc")
_CACHING = ("ca", "cg", "cs", "lu", "cv", "wb", "wt", "L2::64B", "L2::128B", "L2::256B", "L2::cache_hint")
_EVICTION = ("L1::no_allocate", *(f"L1::evict_{when}" for when in ("normal", "unchanged", "first", "last")))

# Emits the access itself. It takes the lanes that passed the checks, and their host addresses.
Access = Callable[[Lanes, Lanes], None]


class RegionRow:
    """One row of the region table."""

    def __init__(self, op: Instruction, region: Any) -> None:
        self._builder = builder = op.builder
        self._row = builder.gep(op.regions, [builder.mul(region, U64.element(layout.REGION_COLUMNS))])

    def read(self, column: int) -> Any:
        return self._builder.load(self._pointer(column))

    def flag(self, bits: int) -> None:
        flags = self._builder.or_(self.read(layout.FLAGS), U64.element(bits))
        self._builder.store(flags, self._pointer(layout.FLAGS))

    def _pointer(self, column: int) -> Any:
        return self._builder.gep(self._row, [U32.element(column)])


def gather(addresses: Lanes, type: Type, lanes: Lanes) -> Lanes:
    builder = addresses.builder
    arguments = [_pointers(addresses, type), U32.element(1), lanes.value, ir.Constant(type.vector, None)]
    return Lanes(
        builder, type, intrinsic(builder, f"llvm.masked.gather.{type.suffix}.v32p0", type.vector, arguments)
    )


def scatter(addresses: Lanes, value: Lanes, lanes: Lanes) -> None:
    arguments = [value.value, _pointers(addresses, value.type), U32.element(1), lanes.value]
    intrinsic(value.builder, f"llvm.masked.scatter.{value.type.suffix}.v32p0", ir.VoidType(), arguments)


def _pointers(addresses: Lanes, type: Type) -> Any:
    return addresses.builder.inttoptr(addresses.value, ir.VectorType(type.element.as_pointer(), WARP))


def checked_access(
    op: Instruction,
    operand: int,
    width: int,
    access: Access,
    *,
    writes: bool,
    space: str = "",
    lanes: Lanes | None = None,
    extent: Lanes | None = None,
    offset: Lanes | int = 0,
) -> None:
    """Emits the checks of alignment and bounds for an address operand, and then the access.

    An address must be a multiple of `width`. By default each active lane accesses `width` bytes, in the state
    space that the opcode names. `lanes`, `extent` and `space` override those three. `offset` is added to the
    address.
    """
    if width < 1:  # a predicate has less than a byte, but the host would access a whole one
        raise op.unsupported()
    builder, active, reach = op.builder, lanes or op.active, extent.to(S64) if extent else width
    while op.take(*_ORDERING, *_CACHING, *_EVICTION):
        pass
    address = op.read(operand, U64, 0) + op.read(operand, U64, 1) + offset
    op.fail_if((active & (address & width - 1).compare("!=", 0)).any(), layout.MISALIGNED)
    if (window := SPACE_REGIONS.get(space or op.take(*SPACE_REGIONS, *ABSOLUTE_SPACES) or "")) is not None:
        _access_region(op, U64.element(window), address.to(U32).to(S64), active, reach, access, writes)
        return

    # Lanes nearly always point into one region. If not, each region gets a pass of the loop.
    regions = address + (1 << layout.REGION_BITS - 1) >> layout.REGION_BITS
    op.fail_if((active & (regions >= layout.MAX_REGIONS)).any(), layout.ILLEGAL_ADDRESS)
    offsets = (address - (regions << layout.REGION_BITS)).to(S64)

    def access_one_region(waiting: Any) -> Any:
        # If no lane is active, this is lane 0, whose address was not checked. Its row must still exist.
        first = builder.and_(first_lane(builder, waiting), U32.element(WARP - 1))
        region = builder.extract_element((regions & layout.MAX_REGIONS - 1).value, first)
        remaining = from_ballot(builder, waiting)
        lanes = remaining & regions.equals(broadcast(builder, U64, region))
        _access_region(op, region, offsets, lanes, reach, access, writes)
        return (remaining & ~lanes).ballot()

    loop_over_lanes(active, access_one_region)


def _access_region(
    op: Instruction,
    region: Any,
    offsets: Lanes,
    lanes: Lanes,
    width: Lanes | int,
    access: Access,
    writes: bool,
) -> None:
    builder, row = op.builder, RegionRow(op, region)

    def column(index: int) -> Lanes:
        return broadcast(builder, S64, row.read(index))

    def outside(low: int, high: int) -> Lanes:
        return lanes & ((offsets < column(low)) | (offsets > column(high) - width))

    with builder.if_then(outside(layout.BEGIN, layout.END).any(), likely=False):
        if op.is_logged:
            log_accesses(op, region, offsets, outside(layout.LOW, layout.HIGH), width, writes)
        op.fail_if(outside(layout.LOW, layout.HIGH).any(), layout.ILLEGAL_ADDRESS)
        row.flag(layout.STRAY_WRITE if writes else layout.STRAY_READ)
    if writes:
        row.flag(layout.WRITTEN)
    host = column(layout.HOST) + offsets
    if not isinstance(region, ir.Constant) or region.constant == layout.LOCAL:
        host = host + op.lane.to(S64) * (column(layout.LANE_STRIDE) & 0xFFFFFFFF)
    is_private = isinstance(region, ir.Constant) and region.constant != layout.SHARED
    if op.is_logged and not is_private:
        log_accesses(op, region, offsets, lanes, width, writes, (access, host) if writes else None)
        if writes:
            return
    access(lanes, host)
