"""The instructions atom and red. The lanes of a warp update memory one at a time, from the lowest up."""

import operator
from collections.abc import Callable
from typing import Any

from mutkern.device.simulator import layout
from mutkern.device.simulator.access import checked_access
from mutkern.device.simulator.formats import DOUBLE, SINGLE, sum_for_rounding
from mutkern.device.simulator.instruction import FLOAT_TYPES, Instruction, defines
from mutkern.device.simulator.instructions.integer import OPERATIONS
from mutkern.device.simulator.lanes import (
    F64,
    U32,
    U64,
    Lanes,
    Type,
    broadcast,
    first_lane,
    loop_over_lanes,
    where,
)

# Each takes the value in memory and the operand, and gives the new value.
INTEGER_UPDATES: dict[str, Callable[[Lanes, Lanes], Lanes]] = {
    "add": operator.add,
    **{name: OPERATIONS[name] for name in ("and", "or", "xor", "min", "max")},
    "exch": lambda old, given: given,
    "inc": lambda old, given: where(old >= given, 0, old + 1),
    "dec": lambda old, given: where(old.equals(0) | (old > given), given, old - 1),
}


@defines("atom", "red")
def update_memory(op: Instruction) -> None:
    address = int(op.name == "atom")
    update_in_turn(op, address, op.bits_type(), _choose_update(op, address))


def update_in_turn(op: Instruction, address: int, type: Type, update: Callable[[Lanes], Lanes]) -> None:
    """`address` is the number of that operand. If there is one before it, that receives the old value."""
    builder = op.builder

    def access(lanes: Lanes, host: Lanes) -> None:
        loop_over_lanes(lanes, lambda waiting: update_first_lane(waiting, host))

    def update_first_lane(waiting: Any, host: Lanes) -> Any:
        lane = first_lane(builder, waiting)
        pointer = builder.inttoptr(builder.extract_element(host.value, lane), type.element.as_pointer())
        old = broadcast(builder, type, builder.load(pointer, align=1))
        builder.store(builder.extract_element(update(old).value, lane), pointer, align=1)
        if address:
            op.write(old, lanes=op.lane.equals(broadcast(builder, U32, lane)))
        return builder.and_(waiting, builder.sub(waiting, U32.element(1)))

    checked_access(op, address, type.bits // 8, access, writes=True)


def _choose_update(op: Instruction, address: int) -> Callable[[Lanes], Lanes]:
    given = op.read(address + 1, op.bits_type())
    if op.types[0] in FLOAT_TYPES:
        op.require("add")
        op.take("noftz")
        return _float_addition(op, address, given)
    if (operation := op.require(*INTEGER_UPDATES, "cas")) != "cas":
        return lambda old: INTEGER_UPDATES[operation](old, given)
    replacement = op.read(address + 2, op.bits_type())
    return lambda old: where(old.equals(given), replacement, old)


def _float_addition(op: Instruction, address: int, given: Lanes) -> Callable[[Lanes], Lanes]:
    format = op.format
    region = op.read(address, U64, 0) >> layout.REGION_BITS
    in_shared = region.equals(layout.SHARED) | any(m.startswith("shared") for m in op.modifiers)

    def flushed(value: Lanes) -> Lanes:
        """Flushes fp32 subnormals, as a GPU does in global memory but not in shared memory."""
        return where(in_shared, value, format.flush(value)) if format == SINGLE else value

    def add(old: Lanes) -> Lanes:
        result = old.like(0)
        for shift in range(0, old.type.bits, format.storage.bits):
            a, b = (flushed(format.decode((x >> shift).to(format.storage))) for x in (old, given))
            native = format in (SINGLE, DOUBLE)
            total = a + b if native else format.round(sum_for_rounding(a.to(F64), b.to(F64), "rn"), "rn")
            result = result | format.encode(flushed(total)).to(old.type) << shift
        return result

    return add
