"""Runs one warp for one turn, and handles branches, divergence and waiting for other lanes.

When lanes diverge, they are parked (suspended), and the group at the lowest row runs until it reaches another
group. In the shuffled schedule the groups stay apart, as independent thread scheduling allows, and the group
at the highest row runs for as long as it can. Warp instructions and barriers hold lanes until their partners
have arrived. Lanes that poll an address in vain let other warps run, and later the other lanes.
"""

from typing import Any

from numba import types, uint64
from numba.extending import intrinsic

from mutkern.device.simulator import async_copies, held_stores, jit, layout
from mutkern.device.simulator.handlers import SIGNATURE

# A warp's state: the running group's row and lanes, the lowest row of a parked group, masks of lanes,
ROW, ACTIVE, _REJOIN, ALIVE, _AT_BARRIER, _STALLED, _AWAITED, _RELEASED = range(8)
# its steps, its time, the step up to which loads overlap with its last one, whether groups stay apart,
# whether the shuffle inputs of the released lanes are set, and the row of each parked lane.
STEPS, CLOCK, _OVERLAP, _APART, _SHUFFLE_INPUT_SET, _PARKED = range(8, 14)
# The address and result of its last poll, and how many in a row had the same. POLLS counts only those in
# global memory. _YIELDED has the lanes that have polled for so long that the others go first.
_LAST_POLL, _SPINS, POLLS, _YIELDED = range(_PARKED + 32, _PARKED + 36)
# A block's first warp also counts the warps that have arrived at each named barrier without waiting.
ARRIVALS = _YIELDED + 1
STATE_SIZE = ARRIVALS + layout.BARRIER_NAMES
_NOWHERE = 2**62
_OVERLAPPING_STEPS = 24
_SPINS_IN_A_TURN, _SPINS_BEFORE_OTHER_LANES = 64, 512
_TURN_ENDS = -1  # in place of a status


@intrinsic
def _call_handler(_: Any, handler: Any, registers: Any, operands: Any, mask: Any, regions: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arguments = [
            builder.trunc(value, type) if type == SIGNATURE.return_type else builder.inttoptr(value, type)
            for value, type in zip(values[1:], SIGNATURE.args, strict=True)
        ]
        return builder.call(builder.inttoptr(values[0], SIGNATURE.as_pointer()), arguments)

    return types.int32(*[types.int64] * 5), emit


@jit.inner
def _park(state: Any, lanes: int, row: int) -> None:
    for lane in range(32):
        if lanes >> lane & 1:
            state[_PARKED + lane] = row


@jit.inner
def _pick(state: Any) -> int:
    """Activates the next group of lanes that can run, if there is one. All lanes must be parked."""
    free = state[ALIVE] & ~state[_AT_BARRIER]
    runnable = free & ~state[_STALLED]
    if runnable & ~state[_YIELDED] == 0:
        state[_YIELDED] = 0
    runnable &= ~state[_YIELDED]
    if runnable == 0 and free != 0:
        if state[_AWAITED] & state[_AT_BARRIER]:
            return layout.DEADLOCK
        # The lanes that they wait for have left, or wait at another warp instruction.
        runnable, state[_RELEASED], state[_STALLED], state[_AWAITED] = free, free, 0, 0
    direction, chosen = -1 if state[_APART] else 1, _NOWHERE
    for lane in range(32):
        chosen = min(chosen, direction * state[_PARKED + lane] if runnable >> lane & 1 else _NOWHERE)
    chosen = abs(chosen)
    active, rejoin = 0, _NOWHERE
    for lane in range(32):
        row = state[_PARKED + lane]
        active |= (free >> lane & 1 & (row == chosen)) << lane
        rejoin = min(rejoin, row if free >> lane & 1 and row > chosen else _NOWHERE)
    state[ROW], state[ACTIVE], state[_REJOIN] = chosen, active, _NOWHERE if state[_APART] else rejoin
    state[_STALLED] &= ~active
    if state[_STALLED] == 0:
        state[_AWAITED] = 0
    return layout.OK


@jit.inner
def _missing_members(state: Any, registers: Any, mask_offset: int, lanes: int, active: int) -> int:
    members = 0
    for lane in range(32):
        if lanes >> lane & 1:
            members |= registers[mask_offset // 4 + lane]
    return int(members & state[ALIVE] & ~active)


@jit.inner
def _collect_shuffle_inputs(table: Any, state: Any, registers: Any, row: int) -> int:
    """Collects the values of lanes that wait at different shuffles of the same mode."""
    state[_SHUFFLE_INPUT_SET] = 1
    for lane in range(32):
        if state[_RELEASED] >> lane & 1:
            other = table[state[_PARKED + lane]]
            if other[layout.SHUFFLE_MODE] != table[row, layout.SHUFFLE_MODE]:
                return layout.DEADLOCK  # a shuffle waits for one with the same qualifiers
            if other[layout.SHUFFLED_REGISTER] == layout.NO_REGISTER:
                return layout.SPLIT_EXCHANGE
            registers[layout.SHUFFLE_INPUT * layout.SLOT_WORDS + lane] = registers[
                other[layout.SHUFFLED_REGISTER] // 4 + lane
            ]
    return layout.OK


@jit.inner
def _count_poll(row: Any, state: Any, registers: Any, lanes: int) -> None:
    lane = 0
    while not lanes >> lane & 1:
        lane += 1
    is_global = row[layout.KIND] == layout.POLL
    base = (
        registers[row[layout.EXTRA] // 4 + (1 + is_global) * lane]
        if row[layout.EXTRA]
        else row[layout.OPERANDS + 1]
    )
    poll = (types.int64(base) + row[layout.OPERANDS + 2] << 32) + registers[row[layout.OPERANDS] // 4 + lane]
    state[_LAST_POLL], state[_SPINS] = poll, (state[_SPINS] + 1) * (poll == state[_LAST_POLL])
    state[POLLS] = state[_SPINS] * is_global


@jit.inlined
def _guarded_lanes(table: Any, registers: Any, row: int, active: int) -> int:
    guard = table[uint64(row), layout.GUARD]
    if guard == layout.NO_REGISTER:
        return active
    return int(active & (registers[uint64(guard >> 2)] ^ table[uint64(row), layout.GUARD_FLIP]))


@jit.inlined
def _execute(table: Any, registers: Any, regions: int, row: int, lanes: int) -> int:
    operands = table.ctypes.data + 8 * (row * table.shape[1] + layout.OPERANDS)
    handler = table[uint64(row), layout.HANDLER]
    return int(_call_handler(handler, registers.ctypes.data, operands, lanes, regions))


@jit.inlined
def _run_together(table: Any, state: Any, registers: Any, regions: int, until: int, load_time: int) -> int:
    """Does what `_step` would, for as long as the rows leave the group as it is. Nearly all rows do."""
    row, active, rejoin, clock = state[ROW], state[ACTIVE], state[_REJOIN], state[CLOCK]
    waited, status = clock - state[STEPS], layout.OK
    while clock < until and row < rejoin:
        kind, lanes = table[uint64(row), layout.KIND], _guarded_lanes(table, registers, row, active)
        if lanes != 0 and kind != layout.PLAIN:
            if kind == layout.BRANCH and lanes == active:
                row, clock = table[uint64(row), layout.EXTRA], clock + 1
                continue
            if kind == layout.GLOBAL_LOAD:
                steps = clock + 1 - waited
                if steps >= state[_OVERLAP]:
                    state[_OVERLAP] = steps + _OVERLAPPING_STEPS
                    clock, waited = clock + load_time, waited + load_time
            elif kind != layout.WARP_EXCHANGE or active != state[ALIVE] or state[_RELEASED] != 0:
                break
        if lanes != 0:
            status = _execute(table, registers, regions, row, lanes)
            if status != layout.OK:
                break
        row, clock = row + 1, clock + 1
    state[ROW], state[STEPS], state[CLOCK] = row, clock - waited, clock
    return status


@jit.inner
def _step(
    table: Any,
    state: Any,
    registers: Any,
    regions: int,
    copies: Any,
    shared: Any,
    log: Any,
    load_time: int,
    copy_time: int,
) -> int:
    """Runs one row of any kind. Only global memory takes more than one tick."""
    row, active, status = state[ROW], state[ACTIVE], layout.OK
    state[CLOCK] += 1
    state[STEPS] += 1
    kind, lanes = table[row, layout.KIND], _guarded_lanes(table, registers, row, active)
    state[ROW] = row + 1
    if lanes == 0:
        return layout.OK
    if kind == layout.BRANCH and lanes == active:
        state[ROW] = table[row, layout.EXTRA]
        return layout.OK
    if kind in (layout.BRANCH, layout.EXIT, layout.BARRIER):
        _park(state, active, row + 1)
        if kind == layout.BRANCH:
            _park(state, lanes, table[row, layout.EXTRA])
        elif kind == layout.EXIT:
            state[ALIVE] &= ~lanes
        else:
            state[_AT_BARRIER] |= lanes
        return int(_regroup(state, row))
    if kind == layout.ASYNC_COMMIT:
        async_copies.commit(copies, lanes)
        return layout.OK
    if kind == layout.ASYNC_WAIT:
        async_copies.wait(copies, shared, lanes, table[row, layout.EXTRA])
        return layout.OK
    if kind in (layout.WARP_BARRIER, layout.WARP_EXCHANGE):
        missing = 0
        if active != state[ALIVE]:
            missing = _missing_members(state, registers, table[row, layout.EXTRA], lanes, active)
        if active & state[_RELEASED]:
            if missing and kind == layout.WARP_EXCHANGE and not state[_SHUFFLE_INPUT_SET]:
                status = _collect_shuffle_inputs(table, state, registers, row)
            state[_RELEASED] &= ~active
        elif missing:
            _park(state, active, row)
            state[_STALLED] |= active
            state[_AWAITED] |= missing
            return int(_regroup(state, row))
    if kind == layout.READS_TIME:
        for word in range(2 * layout.SLOT_WORDS):
            registers[layout.TIME * layout.SLOT_WORDS + word] = state[CLOCK] >> 32 * (word % 2)
    if status == layout.OK and table[row, layout.HANDLER] != 0:
        status = _execute(table, registers, regions, row, lanes)
    if status != layout.OK:
        state[ROW] = row
        return status
    if kind in (layout.GLOBAL_LOAD, layout.POLL) and state[STEPS] >= state[_OVERLAP]:
        state[CLOCK], state[_OVERLAP] = state[CLOCK] + load_time, state[STEPS] + _OVERLAPPING_STEPS
    elif kind == layout.ASYNC_COPY:
        async_copies.issue(copies, shared, registers, lanes, table[row, layout.EXTRA], state[CLOCK])
        async_copies.land_issued_by(copies, shared, state[CLOCK] - copy_time)
    elif kind == layout.HELD_STORE:
        held_stores.record(log, registers, lanes)
    elif kind == layout.FENCE:
        held_stores.publish(log)
    elif state[_SHUFFLE_INPUT_SET] and state[_RELEASED] == 0:
        state[_SHUFFLE_INPUT_SET] = 0
        for lane in range(32):
            registers[layout.SHUFFLE_INPUT * layout.SLOT_WORDS + lane] = 0
    if kind in (layout.POLL, layout.SHARED_POLL):
        _count_poll(table[row], state, registers, lanes)
        if (state[_SPINS] + 1) % _SPINS_BEFORE_OTHER_LANES == 0:
            _park(state, active, row + 1)
            state[_YIELDED] |= active
            status = _regroup(state, row + 1)
        if (state[_SPINS] + 1) % _SPINS_IN_A_TURN == 0 and status == layout.OK:
            return _TURN_ENDS
    return status


@jit.inlined
def _regroup(state: Any, row: int) -> int:
    """Picks the next group. `row` is where a deadlock is reported."""
    state[ROW] = row
    return int(_pick(state))


@jit.inlined
def run_turn(
    table: Any,
    state: Any,
    registers: Any,
    regions: int,
    copies: Any,
    shared: Any,
    log: Any,
    until: int,
    load_time: int,
    copy_time: int,
) -> int:
    """Runs until the warp's clock reaches `until`."""
    async_copies.land_issued_by(copies, shared, state[CLOCK] - copy_time)
    status = layout.OK
    while state[ACTIVE] != 0 and state[CLOCK] < until and status == layout.OK:
        if not state[_SHUFFLE_INPUT_SET]:
            status = _run_together(table, state, registers, regions, until, load_time)
        if status == layout.OK and state[CLOCK] < until and state[ROW] < state[_REJOIN]:
            status = _step(table, state, registers, regions, copies, shared, log, load_time, copy_time)
            if status == _TURN_ENDS:
                status, until = layout.OK, state[CLOCK]
        if status == layout.OK and state[ROW] >= state[_REJOIN] and state[ACTIVE] != 0:
            _park(state, state[ACTIVE], state[ROW])
            status = _pick(state)
    return status


@jit.inner
def start(state: Any, registers: Any, warp: int, block: int, shape: Any, apart: bool) -> None:
    """Resets a warp, and sets its special registers in the order of SPECIAL_REGISTERS.

    `shape` is the grid, the block and the size of dynamic shared memory.
    """
    gx, gy, gz, bx, by, bz, dynamic = shape
    for i in range(len(registers)):
        registers[i] = 0
    for i in range(len(state)):
        state[i] = 0
    state[_APART] = apart
    for lane in range(32):
        thread = 32 * warp + lane
        state[ALIVE] |= (thread < bx * by * bz) << lane
        tid = (thread % bx, thread // bx % by, thread // (bx * by))
        ctaid = (block % gx, block // gx % gy, block // (gx * gy))
        for slot, value in enumerate((*tid, bx, by, bz, *ctaid, gx, gy, gz, lane, warp, dynamic, -1)):
            registers[slot * layout.SLOT_WORDS + lane] = value
    _pick(state)


@jit.inner
def pass_barrier(state: Any) -> None:
    state[_AT_BARRIER] = 0
    _pick(state)


@jit.inner
def waiting_row(state: Any) -> int:
    """The row of a barrier at which the warp waits."""
    row = 0
    for lane in range(32):
        row = state[_PARKED + lane] - 1 if state[_AT_BARRIER] >> lane & 1 else row
    return row
