"""Quick loads and stores, for a warp whose addresses are all aligned and inside one tensor or window.

Such an access ends the handler. Any other goes on to the code that `access` emits, which can report it.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from llvmlite import ir

from mutkern.device.simulator import layout
from mutkern.device.simulator.access import SPACE_REGIONS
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
    builder = op.builder
    for place in _Place.of(op, 1, type, count):
        with place.if_uniform():
            for i in range(count):
                address = builder.add(place.first, U64.element(i * type.bits // 8))
                value = builder.load(builder.inttoptr(address, type.element.as_pointer()), align=1)
                op.write(broadcast(builder, type, value), i)
            op.finish()

        def write(values: Any) -> None:
            for i in range(count):
                op.write(
                    Lanes(builder, type, picked(builder, values, values, range(i, WARP * count, count))), i
                )
            op.finish()

        with place.if_in_bounds():
            with place.if_consecutive() as (row, mask):
                arguments = [row, U32.element(1), mask, ir.Constant(place.all_values, None)]
                write(intrinsic(builder, f"llvm.masked.load.{place.suffix}.p0", place.all_values, arguments))
            # A CPU's gather is no quicker than this, and takes neither 8 nor 16 bits, nor a vector.
            values = op.on_stack(place.all_values)
            for lane in range(WARP):
                own, in_memory = place.pointers(values, U32.element(lane))
                builder.store(builder.load(in_memory, align=1), own, align=1)
            write(builder.load(values, align=1))


def store_in_bounds(op: Instruction, type: Type, count: int) -> None:
    builder = op.builder
    for place in _Place.of(op, 0, type, count):
        with place.if_in_bounds():
            place.mark_written()
            parts = [op.read(1, type, i).value for i in range(count)]
            while len(parts) > 1:
                pairs = zip(parts[::2], parts[1::2], strict=True)
                parts = [picked(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
            order = [i * WARP + lane for lane in range(WARP) for i in range(count)]
            interleaved = picked(builder, parts[0], parts[0], order)
            with place.if_consecutive() as (row, mask):
                arguments = [interleaved, row, U32.element(1), mask]
                intrinsic(builder, f"llvm.masked.store.{place.suffix}.p0", ir.VoidType(), arguments)
                op.finish()
            builder.store(interleaved, values := op.on_stack(place.all_values), align=1)

            def store_one(waiting: Any, place: _Place = place, values: Any = values) -> Any:
                own, in_memory = place.pointers(values, first_lane(builder, waiting))
                builder.store(builder.load(own, align=1), in_memory, align=1)
                return builder.and_(waiting, builder.sub(waiting, U32.element(1)))

            loop_over_lanes(op.active, store_one)
            op.finish()


class _Place:
    """Where the lanes of one instruction point. Distances count from the start of the tensor or window."""

    @classmethod
    def of(cls, op: Instruction, operand: int, type: Type, count: int) -> Iterator["_Place"]:
        """Yields nothing for an instruction that always needs the full checks."""
        window = next((SPACE_REGIONS[word] for word in op.modifiers if word in SPACE_REGIONS), None)
        if type.bits >= 8 and window != layout.LOCAL and not op.is_logged:
            yield cls(op, operand, type, count, window)

    def __init__(self, op: Instruction, operand: int, type: Type, count: int, window: int | None) -> None:
        self._op, self._builder, self._count, self._width = op, op.builder, count, count * type.bits // 8
        self.all_values = ir.VectorType(type.element, WARP * count)
        self.suffix = f"v{WARP * count}i{type.bits}"
        builder, size = op.builder, U64 if window is None else U32
        self._addresses = op.read(operand, size, 0) + op.read(operand, size, 1)
        self._lane = first_lane(builder, op.active.ballot())
        self._address = builder.add(*(op.read_lane(operand, size, part, self._lane) for part in (0, 1)))
        address, region, origin = (
            builder.zext(self._address, U64.element),
            U64.element(window),
            U64.element(0),
        )
        if window is None:
            region = builder.and_(
                builder.lshr(address, U64.element(layout.REGION_BITS)), U64.element(layout.MAX_REGIONS - 1)
            )
            origin = builder.shl(region, U64.element(layout.REGION_BITS))
        self._row = builder.gep(op.regions, [builder.mul(region, U64.element(layout.REGION_COLUMNS))])
        begin, end, host, stride = map(
            self._column, (layout.BEGIN, layout.END, layout.HOST, layout.LANE_STRIDE)
        )
        self._start, self._host = builder.add(origin, begin), builder.add(host, begin)
        self._last = builder.sub(builder.sub(end, begin), U64.element(self._width))
        self._distance = builder.sub(address, self._start)
        self.first = builder.add(self._host, self._distance)
        # An empty region makes the last distance negative, and so huge.
        fits = builder.and_(
            builder.icmp_unsigned("<", self._last, U64.element(2**31)),
            builder.icmp_unsigned("<=", self._distance, self._last),
        )
        unwanted = builder.or_(builder.and_(address, U64.element(self._width - 1)), stride)
        self._is_first_legal = builder.and_(fits, builder.icmp_unsigned("==", unwanted, U64.element(0)))
        self._distances: Any = None

    def _column(self, index: int) -> Any:
        return self._builder.load(self._builder.gep(self._row, [U32.element(index)]))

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
    def if_in_bounds(self) -> Iterator[None]:
        distances = self._addresses - self._everywhere(self._start)
        is_misaligned = ~(self._addresses & self._width - 1).equals(0)
        with self._unless((distances > self._everywhere(self._last)) | is_misaligned):
            self._in_bounds = distances.to(U32)
            yield

    @contextlib.contextmanager
    def if_consecutive(self) -> Iterator[tuple[Any, Any]]:
        """Gives the pointer that lane 0 would have, and a mask with a bit for each value."""
        builder, op = self._builder, self._op
        before = builder.mul(builder.zext(self._lane, U64.element), U64.element(self._width))
        lowest = builder.trunc(builder.sub(self._distance, before), U32.element)
        with self._unless(~self._in_bounds.equals(broadcast(builder, U32, lowest) + op.lane * self._width)):
            owners = [lane for lane in range(WARP) for _ in range(self._count)]
            row = builder.inttoptr(builder.sub(self.first, before), self.all_values.as_pointer())
            yield row, picked(builder, op.active.value, op.active.value, owners)
        # An inactive lane gets the first distance of all, which is legal.
        self._distances = op.on_stack(U32.vector)
        builder.store(where(op.active, self._in_bounds, 0).value, self._distances, align=1)

    def pointers(self, values: Any, lane: Any) -> tuple[Any, Any]:
        """Where one lane's values lie among those of all lanes, and in the simulated memory."""
        builder, own = self._builder, ir.IntType(8 * self._width).as_pointer()
        distance = builder.load(
            builder.gep(builder.bitcast(self._distances, U32.element.as_pointer()), [lane])
        )
        address = builder.add(self._host, builder.zext(distance, U64.element))
        return builder.gep(builder.bitcast(values, own), [lane]), builder.inttoptr(address, own)

    def mark_written(self) -> None:
        flags = self._builder.gep(self._row, [U32.element(layout.FLAGS)])
        self._builder.store(self._builder.or_(self._builder.load(flags), U64.element(layout.WRITTEN)), flags)
