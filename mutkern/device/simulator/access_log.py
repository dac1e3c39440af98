"""The log that handlers write for the race detector. Only instructions marked `.logged` have this code."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from mutkern.device.simulator import layout
from mutkern.device.simulator.instruction import Instruction, defines
from mutkern.device.simulator.lanes import (
    S64,
    U32,
    U64,
    Lanes,
    broadcast,
    first_lane,
    loop_over_lanes,
)

# A record is one lane's access. It has the addresses of the row's operands and of the warp's registers.
# CHANGED has a bit for each byte that a write changed. An event has only a mask of lanes, in LANE.
OPERANDS, REGISTERS, BLOCK, LANE, REGION, OFFSET, WIDTH, CHANGED = range(8)
COLUMNS, CAPACITY = 8, 2**14
IS_READ = -1  # in CHANGED
# A header follows the records. When they fill the log, the handler calls a function that returns a status.
COUNT, FLUSH = range(2)


@defines("event", floating=False)
def event(op: Instruction) -> None:
    """Not a PTX instruction: `logged_ptx` adds it where a thread synchronises."""
    op.modifiers.clear()
    _append(op, [op.builder.zext(op.active.ballot(), U64.element), *[U64.element(0)] * 4])


def log_accesses(
    op: Instruction,
    region: Any,
    offsets: Lanes,
    lanes: Lanes,
    width: Lanes | int,
    writes: bool,
    write: tuple[Callable[[Lanes, Lanes], None], Lanes] | None = None,
) -> None:
    """Logs each lane's access. With `write` and its host addresses, it also makes it, to see what changes."""
    builder, widths = op.builder, offsets.like(width).to(S64)

    def log_first_lane(waiting: Any) -> Any:
        lane = first_lane(builder, waiting)
        changed = U64.element(0 if writes else IS_READ)
        if write is not None:
            (access, host), data = write, ir.VectorType(ir.IntType(8), width)
            pointer = builder.inttoptr(builder.extract_element(host.value, lane), data.as_pointer())
            before = builder.load(pointer, align=1)
            access(op.lane.equals(broadcast(builder, U32, lane)), host)
            differs = builder.icmp_unsigned("!=", before, builder.load(pointer, align=1))
            changed = builder.zext(builder.bitcast(differs, ir.IntType(width)), U64.element)
        place = [builder.extract_element(values.value, lane) for values in (offsets, widths)]
        _append(op, [builder.zext(lane, U64.element), region, *place, changed])
        return builder.and_(waiting, builder.sub(waiting, U32.element(1)))

    with builder.if_then(lanes.any()):
        loop_over_lanes(lanes, log_first_lane)


def _append(op: Instruction, fields: list[Any]) -> None:
    builder = op.builder

    def special(name: str) -> Lanes:
        return op.read_internal(layout.SPECIAL_REGISTERS.index(name)).to(U64)

    def word(index: Any) -> Any:
        return builder.gep(log, [index])

    address = builder.load(builder.gep(op.regions, [U32.element(layout.ACCESS_LOG)]))
    log = builder.inttoptr(address, U64.element.as_pointer())
    counter, flush = (word(U64.element(CAPACITY * COLUMNS + column)) for column in (COUNT, FLUSH))
    block = (special("%ctaid.z") * special("%nctaid.y") + special("%ctaid.y")) * special("%nctaid.x")
    block = block + special("%ctaid.x")
    origin = [builder.ptrtoint(pointer, U64.element) for pointer in (op.row, op.registers)]
    count = builder.load(counter)
    for column, value in enumerate([*origin, builder.extract_element(block.value, U32.element(0)), *fields]):
        builder.store(value, word(builder.add(builder.mul(count, U64.element(COLUMNS)), U64.element(column))))
    builder.store(count := builder.add(count, U64.element(1)), counter)
    with builder.if_then(builder.icmp_unsigned("==", count, U64.element(CAPACITY)), likely=False):
        function = builder.inttoptr(builder.load(flush), ir.FunctionType(U32.element, []).as_pointer())
        op.fail_if(builder.icmp_unsigned("!=", builder.call(function, []), U32.element(0)), layout.TOO_LONG)
