"""Quick loads and stores, for a warp whose addresses are all aligned and inside one tensor or window.

Such an access ends the handler. Any other goes on to the code that `access` emits, which can report it.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from llvmlite import ir

from mutkern.device.simulator import layout
from mutkern.device.simulator.access import SPACE_REGIONS, RegionRow
from mutkern.device.simulator.instruction import Instruction
from mutkern.device.simulator.lanes import (
    U32,
    U64,
    WARP,
    Lanes,
    Type,
    broadcast,
    first_lane,
    intrinsic,
    loop_over_lanes,
    picked,
    where,
)


def load_in_bounds(op: Instruction, type: Type, count: int) -> None:
    if not _has_quick_path(op, type):
        return
    builder, target = op.builder, _Addresses(op, 1, type, count)

    def write(values: Any) -> None:
        for i in range(count):
            op.write(Lanes(builder, type, picked(builder, values, values, range(i, WARP * count, count))), i)
        op.finish()

    with target.if_uniform():
        for i in range(count):
            address = builder.add(target.first, U64.element(i * type.bits // 8))
            value = builder.load(builder.inttoptr(address, type.element.as_pointer()), align=1)
            op.write(broadcast(builder, type, value), i)
        op.finish()
    with target.if_in_bounds() as distances:
        with target.if_consecutive(distances) as (row, mask):
            arguments = [row, U32.element(1), mask, ir.Constant(target.all_values, None)]
            write(intrinsic(builder, f"llvm.masked.load.{target.suffix}.p0", target.all_values, arguments))
        # A CPU's gather is no quicker than this, and takes neither 8 nor 16 bits, nor a vector.
        values, table = op.on_stack(target.all_values), target.table_of(distances)
        for lane in range(WARP):
            own, in_memory = target.pointers(values, table, U32.element(lane))
            builder.store(builder.load(in_memory, align=1), own, align=1)
        write(builder.load(values, align=1))


def store_in_bounds(op: Instruction, type: Type, count: int) -> None:
    if not _has_quick_path(op, type):
        return
    builder, target = op.builder, _Addresses(op, 0, type, count)
    with target.if_in_bounds() as distances:
        target.region.flag(layout.WRITTEN)
        parts = [op.read(1, type, i).value for i in range(count)]
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [picked(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
        order = [i * WARP + lane for lane in range(WARP) for i in range(count)]
        interleaved = picked(builder, parts[0], parts[0], order)
        with target.if_consecutive(distances) as (row, mask):
            arguments = [interleaved, row, U32.element(1), mask]
            intrinsic(builder, f"llvm.masked.store.{target.suffix}.p0", ir.VoidType(), arguments)
            op.finish()
        values, table = op.on_stack(target.all_values), target.table_of(distances)
        builder.store(interleaved, values, align=1)

        def store_one(waiting: Any) -> Any:
            own, in_memory = target.pointers(values, table, first_lane(builder, waiting))
            builder.store(builder.load(own, align=1), in_memory, align=1)
            return builder.and_(waiting, builder.sub(waiting, U32.element(1)))

        loop_over_lanes(op.active, store_one)
        op.finish()


def _has_quick_path(op: Instruction, type: Type) -> bool:
    return type.bits >= 8 and "local" not in op.modifiers and not op.is_logged


class _Addresses:
    """Where the lanes of one instruction point. Distances count from the start of the tensor or window."""

    def __init__(self, op: Instruction, operand: int, type: Type, count: int) -> None:
        self._op, self._builder, self._count, self._width = op, op.builder, count, count * type.bits // 8
        self.all_values = ir.VectorType(type.element, WARP * count)
        self.suffix = f"v{WARP * count}i{type.bits}"
        window = next((SPACE_REGIONS[word] for word in op.modifiers if word in SPACE_REGIONS), None)
        builder, word, size = op.builder, U64.element, U64 if window is None else U32
        self._addresses = op.read(operand, size, 0) + op.read(operand, size, 1)
        self._lane = first_lane(builder, op.active.ballot())
        parts = (op.read_lane(operand, size, part, self._lane) for part in (0, 1))
        self._address = address = builder.zext(builder.add(*parts), word)
        if window is None:
            region = builder.and_(
                builder.lshr(address, word(layout.REGION_BITS)), word(layout.MAX_REGIONS - 1)
            )
            origin = builder.shl(region, word(layout.REGION_BITS))
        else:
            region, origin = word(window), word(0)
        self.region = RegionRow(op, region)
        begin, end, host = map(self.region.read, (layout.BEGIN, layout.END, layout.HOST))
        self._start, self._host = builder.add(origin, begin), builder.add(host, begin)
        self._last = builder.sub(builder.sub(end, begin), word(self._width))
        self._distance = builder.sub(address, self._start)
        self.first = builder.add(self._host, self._distance)
        # In an empty region the last distance is negative, and so huge. Only local memory has a lane stride.
        has_room = builder.icmp_unsigned("<", self._last, word(2**31))
        is_inside = builder.and_(has_room, builder.icmp_unsigned("<=", self._distance, self._last))
        misalignment = builder.and_(address, word(self._width - 1))
        stride = self.region.read(layout.LANE_STRIDE)
        is_plain = builder.icmp_unsigned("==", builder.or_(misalignment, stride), word(0))
        self._is_first_legal = builder.and_(is_inside, is_plain)

    def _everywhere(self, scalar: Any) -> Lanes:
        type = self._addresses.type
        return broadcast(self._builder, type, self._builder.trunc(scalar, type.element))

    def _unless(self, lanes: Lanes) -> Any:
        """A context for code that runs if the first lane is legal, and these lanes are all inactive."""
        is_clear = self._builder.not_((self._op.active & lanes).any())
        return self._builder.if_then(self._builder.and_(self._is_first_legal, is_clear))

    def if_uniform(self) -> Any:
        return self._unless(~self._addresses.equals(self._everywhere(self._address)))

    @contextlib.contextmanager
    def if_in_bounds(self) -> Iterator[Lanes]:
        distances = self._addresses - self._everywhere(self._start)
        is_misaligned = ~(self._addresses & self._width - 1).equals(0)
        with self._unless((distances > self._everywhere(self._last)) | is_misaligned):
            yield distances.to(U32)

    @contextlib.contextmanager
    def if_consecutive(self, distances: Lanes) -> Iterator[tuple[Any, Any]]:
        """Gives the pointer that lane 0 would have, and a mask with a bit for each value."""
        builder, op = self._builder, self._op
        before = builder.mul(builder.zext(self._lane, U64.element), U64.element(self._width))
        lowest = broadcast(builder, U32, builder.trunc(builder.sub(self._distance, before), U32.element))
        with self._unless(~distances.equals(lowest + op.lane * self._width)):
            owners = [lane for lane in range(WARP) for _ in range(self._count)]
            row = builder.inttoptr(builder.sub(self.first, before), self.all_values.as_pointer())
            yield row, picked(builder, op.active.value, op.active.value, owners)

    def table_of(self, distances: Lanes) -> Any:
        """Puts the distances in memory. An inactive lane gets 0, which is legal."""
        table = self._op.on_stack(U32.vector)
        self._builder.store(where(self._op.active, distances, 0).value, table, align=1)
        return self._builder.bitcast(table, U32.element.as_pointer())

    def pointers(self, values: Any, table: Any, lane: Any) -> tuple[Any, Any]:
        """Where one lane's values lie among those of all lanes, and in the simulated memory."""
        builder, own = self._builder, ir.IntType(8 * self._width).as_pointer()
        address = builder.add(self._host, builder.zext(builder.load(builder.gep(table, [lane])), U64.element))
        return builder.gep(builder.bitcast(values, own), [lane]), builder.inttoptr(address, own)
