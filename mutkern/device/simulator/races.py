"""Reads the access log, and finds stray accesses and races. docs/devices.md says what counts as a race.

Each unit of memory remembers its last write and two other accesses. Time is the number of a record. An
earlier access is ordered before a later one if its thread has passed a barrier or released since then, and in
the second case the later thread has acquired. Releases are not matched to acquires, so races may be missed,
but flags, tickets and locks are not reported.
"""

from typing import Any, NamedTuple

from numba import int64

from mutkern.device.simulator import access_log, jit, layout
from mutkern.device.simulator.access_log import BLOCK, CHANGED, LANE, OFFSET, REGION, WIDTH

# Columns of `State.rows`, and the values of the first two.
EVENT, FLAGS, PENDING_GROUPS = range(ROW_COLUMNS := 3)
EVENTS = _BARRIER, _PARTIAL_BARRIER, _WARP_BARRIER, _FENCE, _COMMIT, _WAIT, _LABEL = range(1, 8)
# STRONG is atomic or volatile. RETRIES is a compare-and-swap, whose loop tolerates a stale read before it.
ATOMIC, STRONG, ACQUIRES, RELEASES, RETRIES, ASYNC = (1 << bit for bit in range(6))

# Kinds of access. SAME_WRITE leaves the value unchanged. ECHOED_WRITE was repeated by another thread.
READ, WRITE, SAME_WRITE, ECHOED_WRITE, UPDATE, COPY = range(6)
# How far apart two threads are.
SAME_THREAD, SAME_WARP, SAME_BLOCK, OTHER_BLOCK = range(4)

# An access in a cell. THREAD is block << 10 | thread, and WHAT is row << 3 | kind. PHASE is the group of a
# copy, or otherwise the number of labels that the warp has passed.
_TIME, _THREAD, _WHAT, _PHASE = range(4)
CELL_SHAPE = (3, 4)
MAX_BLOCKS = 2**21
# The times of the last events of a block or warp, and for a warp its block and its count of labels.
_SYNCHRONISED, _FENCED, _RELEASED, _ACQUIRED, _BARRIERS, _OWNER, _LABELS = range(GROUP_COLUMNS := 7)
# A thread's counts of barriers, and of committed and landed groups of copies, and when recent groups landed.
_PASSED, _COMMITTED, _LANDED, _LANDINGS = range(4)
_KEPT_LANDINGS = 16
THREAD_COLUMNS = _LANDINGS + _KEPT_LANDINGS
# A row of `State.strays`, for the reads and the writes of one instruction. It keeps the furthest access.
STRAY_TIME, STRAY_REGION, STRAY_OFFSET, STRAY_WIDTH, _STRAY_DISTANCE = range(STRAY_COLUMNS := 5)
# A row of `State.races`.
RACE_TIME, EARLIER, LATER, DISTANCE, IS_SHARED = range(RACE_COLUMNS := 5)


class State(NamedTuple):
    """The detector's memory for one launch."""

    rows: Any
    regions: Any
    first_cells: Any  # of each region, or -1 if races in it are not looked for
    cells: Any
    overruns: Any  # for each byte of shared memory, how far it is from the nearest array
    blocks: Any
    warps: Any  # of the resident blocks
    threads: Any
    strays: Any
    races: Any
    unit: int  # the bytes of a cell
    warps_in_block: int
    first_operands: int
    row_bytes: int
    first_registers: int
    register_bytes: int
    is_triton: bool


@jit.entry_point
def analyse(state: State, log: Any, count: int, first_time: int) -> None:
    for number in range(count):
        record, time = log[number], first_time + number
        row = (record[access_log.OPERANDS] - state.first_operands) // state.row_bytes
        warp = (record[access_log.REGISTERS] - state.first_registers) // state.register_bytes
        if state.warps[warp, _OWNER] != record[BLOCK]:
            state.warps[warp, _OWNER], state.warps[warp, _LABELS] = record[BLOCK], 0
            for lane in range(32):
                state.threads[32 * warp + lane, _PASSED] = 0
        if state.rows[row, EVENT]:
            _note_event(state, row, warp, record[BLOCK], record[LANE], time)
        elif not _note_if_stray(state, record, row, time) and state.first_cells[record[REGION]] >= 0:
            _note_access(state, record, row, warp, time)


@jit.inner
def _note_event(state: State, row: int, number: int, block_number: int, lanes: int, time: int) -> None:
    event, warp, block = state.rows[row, EVENT], state.warps[number], state.blocks[block_number]
    if event == _PARTIAL_BARRIER:  # which warps it joins is not followed, so it is taken to join all
        block[_SYNCHRONISED] = time
    elif event == _WARP_BARRIER:
        warp[_SYNCHRONISED] = time
    elif event == _FENCE:
        warp[_FENCED] = block[_FENCED] = time
    warp[_LABELS] = 0 if event == _BARRIER else warp[_LABELS] + (event == _LABEL)
    for lane in range(32):
        thread = state.threads[32 * number + lane]
        if not lanes >> lane & 1:
            continue
        thread[_PASSED] += event == _BARRIER
        thread[_COMMITTED] += event == _COMMIT
        if thread[_PASSED] > block[_BARRIERS]:  # it is the first to leave this barrier
            block[_BARRIERS], block[_SYNCHRONISED] = thread[_PASSED], time
        while event == _WAIT and thread[_LANDED] < thread[_COMMITTED] - state.rows[row, PENDING_GROUPS]:
            thread[_LANDINGS + thread[_LANDED] % _KEPT_LANDINGS] = time
            thread[_LANDED] += 1


@jit.inner
def _note_if_stray(state: State, record: Any, row: int, time: int) -> bool:
    region, start, end = state.regions[record[REGION]], record[OFFSET], record[OFFSET] + record[WIDTH]
    distance = max(region[layout.BEGIN] - start, end - region[layout.END])
    if distance <= 0 and record[REGION] == layout.SHARED:
        distance = max(state.overruns[start], state.overruns[end - 1])
    if distance <= 0:
        return False
    stray = state.strays[row, int64(record[CHANGED] != access_log.IS_READ)]
    stray[STRAY_TIME] = stray[STRAY_TIME] or time
    if distance > stray[_STRAY_DISTANCE]:
        stray[STRAY_REGION], stray[STRAY_OFFSET], stray[STRAY_WIDTH] = record[REGION], start, record[WIDTH]
        stray[_STRAY_DISTANCE] = distance
    return True


@jit.inner
def _note_access(state: State, record: Any, row: int, warp: int, time: int) -> None:
    flags, is_shared = state.rows[row, FLAGS], record[REGION] == layout.SHARED
    thread = record[BLOCK] << 10 | warp % state.warps_in_block << 5 | record[LANE]
    for group in (state.warps[warp], state.blocks[record[BLOCK]]):
        if flags & ACQUIRES:
            group[_ACQUIRED] = time
        if flags & STRONG and record[CHANGED] != access_log.IS_READ:
            group[_RELEASED] = time if flags & RELEASES else max(group[_RELEASED], group[_FENCED])
    first = state.first_cells[record[REGION]] + record[OFFSET] // state.unit
    first += is_shared * (warp // state.warps_in_block) * (len(state.overruns) // state.unit)
    for i in range(max(1, record[WIDTH] // state.unit)):
        kind, phase, cell = READ, state.warps[warp, _LABELS], state.cells[first + i]
        if flags & ATOMIC:
            kind = UPDATE
        elif flags & ASYNC and is_shared:
            kind, phase = COPY, state.threads[32 * warp + record[LANE], _COMMITTED]
        elif record[CHANGED] != access_log.IS_READ:
            kind = WRITE if record[CHANGED] >> i * state.unit & (1 << state.unit) - 1 else SAME_WRITE
        for slot in range(3):
            earlier = cell[slot]
            if slot and kind == READ and earlier[_WHAT] & 7 != UPDATE:
                continue
            if not _is_ordered(state, earlier, thread, warp, is_shared):
                if kind == SAME_WRITE and earlier[_WHAT] & 7 == WRITE:
                    earlier[_WHAT] += ECHOED_WRITE - WRITE
                elif _conflicts(state, earlier, thread, row << 3 | kind, phase, is_shared):
                    _note_race(state, earlier, thread, row << 3 | kind, is_shared, time)
        is_write = kind in (WRITE, COPY)
        if not is_write and _is_worth_keeping(state, cell, thread, warp, is_shared):
            for column in range(4):
                cell[2, column] = cell[1, column]
        kept = cell[0 if is_write else 1]
        kept[_TIME], kept[_THREAD], kept[_WHAT], kept[_PHASE] = time, thread, row << 3 | kind, phase


@jit.inner
def _distance(first: int, second: int) -> int:
    bits = first ^ second
    return (bits > 0) + (bits >= 32) + (bits >= 1024)


@jit.inner
def _is_worth_keeping(state: State, cell: Any, thread: int, warp: int, is_shared: bool) -> bool:
    """Of the two accesses that are not the last write, the one from further away races with more threads."""
    if _is_ordered(state, cell[1], thread, warp, is_shared):
        return False
    is_further = _distance(int64(cell[1, _THREAD]), thread) >= _distance(int64(cell[2, _THREAD]), thread)
    return bool(is_further or _is_ordered(state, cell[2], thread, warp, is_shared))


@jit.inner
def _is_ordered(state: State, earlier: Any, thread: int, warp: int, is_shared: bool) -> bool:
    time, other = int64(earlier[_TIME]), int64(earlier[_THREAD])
    distance = _distance(other, thread)
    if time == 0 or (is_shared and distance == OTHER_BLOCK):  # that block had this shared memory before
        return True
    other_warp = warp - (thread >> 5 & 31) + (other >> 5 & 31)
    if earlier[_WHAT] & 7 == COPY:
        issuer, group = state.threads[32 * other_warp + (other & 31)], earlier[_PHASE]
        if group >= issuer[_LANDED]:
            return False
        if group + _KEPT_LANDINGS >= issuer[_LANDED]:
            time = issuer[_LANDINGS + group % _KEPT_LANDINGS]
    if distance == SAME_THREAD:
        return True
    source, target = state.blocks[other >> 10], state.blocks[thread >> 10]
    if distance != OTHER_BLOCK:
        if target[_SYNCHRONISED] > time or (
            distance == SAME_WARP and state.warps[warp, _SYNCHRONISED] > time
        ):
            return True
        source, target = state.warps[other_warp], state.warps[warp]
    is_released = source[_RELEASED] >= time or state.rows[earlier[_WHAT] >> 3, FLAGS] & STRONG != 0
    return bool(is_released and target[_ACQUIRED] > time)


@jit.inner
def _conflicts(state: State, earlier: Any, thread: int, what: int, phase: int, is_shared: bool) -> bool:
    """Whether the order of two accesses matters, given that nothing fixes it."""
    first, second = earlier[_WHAT] & 7, what & 7
    first_row, second_row = earlier[_WHAT] >> 3, what >> 3
    first_flags, second_flags = state.rows[first_row, FLAGS], state.rows[second_row, FLAGS]
    if first_flags & second_flags & STRONG:
        return first in (WRITE, ECHOED_WRITE) and second == WRITE
    if state.is_triton and _distance(int64(earlier[_THREAD]), thread) != OTHER_BLOCK:
        # Triton loads a small tensor in more threads than store it. The others may get the new value, and
        # drop it. So a load counts only if it follows the store in the program.
        is_first_earlier = (int64(earlier[_PHASE]) << 24) + first_row < (phase << 24) + second_row
        if (first == READ and is_first_earlier) or (second == READ and not is_first_earlier):
            return False
    if first == UPDATE or second == UPDATE:
        is_read = first == READ or second == READ
        return not is_read or (is_shared and (first_flags | second_flags) & RETRIES == 0)
    if second in (WRITE, COPY):
        return not (first == second == COPY)
    return bool(first in (WRITE, COPY))


@jit.inner
def _note_race(state: State, earlier: Any, thread: int, what: int, is_shared: bool, time: int) -> None:
    """Keeps one race for each pair of instructions: the one between the threads that are furthest apart."""
    distance = _distance(int64(earlier[_THREAD]), thread)
    for number in range(len(state.races)):
        race = state.races[number]
        if race[RACE_TIME] == 0:
            race[RACE_TIME], race[EARLIER], race[LATER], race[IS_SHARED] = (
                time,
                earlier[_WHAT],
                what,
                is_shared,
            )
        if race[EARLIER] == earlier[_WHAT] and race[LATER] == what:
            race[DISTANCE] = max(race[DISTANCE], distance)
            return
