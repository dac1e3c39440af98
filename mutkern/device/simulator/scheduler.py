"""Runs the blocks of a launch: branches, divergence, barriers, and the order of warps.

Lanes that branch apart are parked, and the group at the lowest row runs until it catches up with
another. Warp instructions and barriers hold lanes until their partners have arrived.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import config, njit, types
from numba.extending import intrinsic

from mutkern import cache
from mutkern.device.simulator import async_copies
from mutkern.device.simulator.handlers import SIGNATURE
from mutkern.device.simulator.layout import (
    ASYNC_COMMIT,
    ASYNC_COPY,
    ASYNC_WAIT,
    BARRIER,
    BRANCH,
    DEADLOCK,
    EXIT,
    EXTRA,
    GUARD,
    GUARD_FLIP,
    HANDLER,
    HIGH,
    HOST,
    KIND,
    LOCAL,
    NO_GUARD,
    OK,
    OPERANDS,
    SLOT_BYTES,
    SPLIT_EXCHANGE,
    STEP_LIMIT,
    WARP_BARRIER,
    WARP_EXCHANGE,
)

ORDINARY, FORWARD, REVERSE, SHUFFLED = range(4)
SCHEDULES = {"ordinary": ORDINARY, "forward": FORWARD, "reverse": REVERSE, "shuffled": SHUFFLED}

# Ordinarily warps take short turns of random length, so they drift apart a little, as on a GPU.
# In the other schedules a warp runs to its next barrier; the cap lets one that polls a flag give way.
_SHORTEST_TURN, _LONGEST_TURN, _ADVERSARIAL_TURN = 16, 48, 2**20
# Ordinarily an asynchronous copy takes this many steps. The forward schedule lands it at once, and the
# other two only when it is waited for.
_COPY_LATENCY = 128

# A warp's state: the running group's row and lanes, the lowest row of a parked group, masks of
# lanes, its steps, and from _PARKED on the row of each parked lane.
_ROW, _ACTIVE, _REJOIN, _ALIVE, _AT_BARRIER, _STALLED, _AWAITED, _RELEASED, _STEPS, _PARKED = range(10)
_NOWHERE = 2**62
_WORDS = SLOT_BYTES // 4


def _cached(function: Any) -> Any:
    """Numba's own cache would notice a change to this file, but not to the constants compiled into it."""
    usual, config.CACHE_DIR = config.CACHE_DIR, str(cache.root() / "numba" / cache.code_version()[:16])
    try:
        return njit(cache=True, nogil=True)(function)
    finally:
        config.CACHE_DIR = usual


@intrinsic
def _call_handler(_: Any, handler: Any, registers: Any, operands: Any, mask: Any, regions: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arguments = [
            builder.trunc(value, type) if type == SIGNATURE.return_type else builder.inttoptr(value, type)
            for value, type in zip(values[1:], SIGNATURE.args, strict=True)
        ]
        return builder.call(builder.inttoptr(values[0], SIGNATURE.as_pointer()), arguments)

    return types.int32(*[types.int64] * 5), emit


@njit(_nrt=False)
def _park(state: Any, lanes: int, row: int) -> None:
    for lane in range(32):
        if lanes >> lane & 1:
            state[_PARKED + lane] = row


@njit(_nrt=False)
def _pick(state: Any) -> int:
    """With every lane parked, makes the lowest group that can run active, if there is one."""
    free = state[_ALIVE] & ~state[_AT_BARRIER]
    runnable = free & ~state[_STALLED]
    if runnable == 0 and free != 0:
        if state[_AWAITED] & state[_AT_BARRIER]:
            return DEADLOCK
        # The lanes that they wait for have left, or wait at another warp instruction.
        runnable, state[_RELEASED], state[_STALLED], state[_AWAITED] = free, free, 0, 0
    lowest = _NOWHERE
    for lane in range(32):
        lowest = min(lowest, state[_PARKED + lane] if runnable >> lane & 1 else _NOWHERE)
    active, rejoin = 0, _NOWHERE
    for lane in range(32):
        row = state[_PARKED + lane]
        active |= (free >> lane & 1 & (row == lowest)) << lane
        rejoin = min(rejoin, row if free >> lane & 1 and row > lowest else _NOWHERE)
    state[_ROW], state[_ACTIVE], state[_REJOIN] = lowest, active, rejoin
    state[_STALLED] &= ~active
    if state[_STALLED] == 0:
        state[_AWAITED] = 0
    return OK


@njit(_nrt=False)
def _missing_members(state: Any, registers: Any, mask_offset: int, lanes: int, active: int) -> int:
    members = 0
    for lane in range(32):
        if lanes >> lane & 1:
            members |= registers[mask_offset // 4 + lane]
    return int(members & state[_ALIVE] & ~active)


@njit(_nrt=False)
def _run_warp(
    table: Any, state: Any, registers: Any, regions: int, turn: int, copies: Any, shared: Any, schedule: int
) -> int:
    row, active, rejoin = state[_ROW], state[_ACTIVE], state[_REJOIN]
    steps, status = 0, OK
    if schedule == ORDINARY:
        async_copies.land_issued_by(copies, shared, state[_STEPS] - _COPY_LATENCY)
    while active != 0 and steps < turn and status == OK:
        steps += 1
        kind, lanes, regroup = table[row, KIND], active, False
        if table[row, GUARD] != NO_GUARD:
            lanes &= registers[table[row, GUARD] // 4] ^ table[row, GUARD_FLIP]
        if lanes == 0:
            row += 1
        elif kind == BRANCH and lanes == active:
            row = table[row, EXTRA]
        elif kind in (BRANCH, EXIT, BARRIER):
            _park(state, active, row + 1)
            if kind == BRANCH:
                _park(state, lanes, table[row, EXTRA])
            elif kind == EXIT:
                state[_ALIVE] &= ~lanes
            else:
                state[_AT_BARRIER] |= lanes
            regroup = True
        elif kind == ASYNC_COMMIT:
            async_copies.commit(copies, lanes)
            row += 1
        elif kind == ASYNC_WAIT:
            async_copies.wait(copies, shared, lanes, table[row, EXTRA])
            row += 1
        else:
            missing = 0
            if kind in (WARP_BARRIER, WARP_EXCHANGE):
                if active != state[_ALIVE]:
                    missing = _missing_members(state, registers, table[row, EXTRA], lanes, active)
                if active & state[_RELEASED]:
                    state[_RELEASED] &= ~active
                    status = SPLIT_EXCHANGE if missing and kind == WARP_EXCHANGE else OK
                    missing = 0
            if missing:
                _park(state, active, row)
                state[_STALLED] |= active
                state[_AWAITED] |= missing
                regroup = True
            elif status == OK:
                if table[row, HANDLER] != 0:
                    operands = table.ctypes.data + 8 * (row * table.shape[1] + OPERANDS)
                    status = _call_handler(
                        table[row, HANDLER], registers.ctypes.data, operands, lanes, regions
                    )
                if kind == ASYNC_COPY and status == OK:
                    now = state[_STEPS] + steps
                    async_copies.issue(copies, shared, registers, lanes, table[row, EXTRA], now)
                    if schedule == FORWARD:
                        async_copies.land_issued_by(copies, shared, now)
                row += status == OK
        if row >= rejoin and not regroup:
            _park(state, active, row)
            regroup = True
        if regroup and status == OK:
            status = _pick(state)
            if status == OK:
                row, active, rejoin = state[_ROW], state[_ACTIVE], state[_REJOIN]
    state[_ROW], state[_ACTIVE], state[_REJOIN] = row, active, rejoin
    state[_STEPS] += steps
    return status


@njit(_nrt=False)
def _random(generator: Any, bound: int) -> int:
    generator[0] = (generator[0] * 1103515245 + 12345) & 0x7FFFFFFFFFFF
    return int((generator[0] >> 16) % bound)


@njit(_nrt=False)
def _arrange(order: Any, schedule: int, generator: Any) -> None:
    for i in range(len(order)):
        order[i] = len(order) - 1 - i if schedule == REVERSE else i
        if schedule == SHUFFLED:
            other = _random(generator, i + 1)
            order[i], order[other] = order[other], order[i]


@njit(_nrt=False)
def _start_warp(state: Any, registers: Any, warp: int, block: int, shape: Any) -> None:
    """`shape` is the grid, the block and the dynamic shared bytes. The order is that of SPECIAL_REGISTERS."""
    gx, gy, gz, bx, by, bz, dynamic = shape
    for i in range(len(registers)):
        registers[i] = 0
    for i in range(len(state)):
        state[i] = 0
    for lane in range(32):
        thread = 32 * warp + lane
        state[_ALIVE] |= (thread < bx * by * bz) << lane
        tid = (thread % bx, thread // bx % by, thread // (bx * by))
        ctaid = (block % gx, block // gx % gy, block // (gx * gy))
        for slot, value in enumerate((*tid, bx, by, bz, *ctaid, gx, gy, gz, lane, warp, dynamic, -1)):
            registers[slot * _WORDS + lane] = value
    _pick(state)


@njit(_nrt=False)
def _run_block(
    table: Any,
    states: Any,
    registers: Any,
    regions: Any,
    copies: Any,
    shared: Any,
    order: Any,
    schedule: int,
    generator: Any,
    limit: int,
) -> tuple[int, int]:
    """The status, and on failure the warp that failed."""
    frames = regions[LOCAL, HOST]
    while True:
        _arrange(order, schedule, generator)
        running = True
        while running:
            running = False
            for warp in order:
                state = states[warp]
                if state[_ACTIVE] == 0:
                    continue
                running, turn = True, _ADVERSARIAL_TURN
                if schedule == ORDINARY:
                    turn = _SHORTEST_TURN + _random(generator, _LONGEST_TURN - _SHORTEST_TURN + 1)
                regions[LOCAL, HOST] = frames + 32 * warp * regions[LOCAL, HIGH]
                status = _run_warp(
                    table, state, registers[warp], regions.ctypes.data, turn, copies[warp], shared, schedule
                )
                regions[LOCAL, HOST] = frames
                if status != OK or state[_STEPS] > limit:
                    return (status if status != OK else STEP_LIMIT), warp
        # Every thread has left or reached a barrier.
        alive = 0
        for warp in order:
            alive |= states[warp, _ALIVE]
            states[warp, _AT_BARRIER] = 0
            _pick(states[warp])
        if alive == 0:
            return OK, 0


@_cached
def run_grid(
    table: Any,
    registers: Any,
    regions: Any,
    scratch: Any,
    fill: int,
    shape: Any,
    schedule: int,
    seed: int,
    limit: int,
) -> tuple[int, int, int]:
    """The status, the row at which a warp failed, and the most steps that a warp took.

    `scratch` is the shared and local memory in words, which each block finds filled with the byte `fill`.
    """
    warps = len(registers)
    states = np.empty((warps, _PARKED + 32), np.int64)
    copies = np.empty((warps, *async_copies.QUEUE_SHAPE), np.int64)
    generator, order = np.full(1, seed), np.empty(warps, np.int64)
    blocks = np.empty(shape[0] * shape[1] * shape[2], np.int64)
    _arrange(blocks, schedule, generator)
    most_steps = 0
    for block in blocks:
        for i in range(len(scratch)):
            scratch[i] = fill * 0x01010101
        for warp in range(warps):
            _start_warp(states[warp], registers[warp], warp, block, shape)
            async_copies.clear(copies[warp])
        status, warp = _run_block(
            table, states, registers, regions, copies, scratch, order, schedule, generator, limit
        )
        if status != OK:
            return status, states[warp, _ROW], most_steps
        for warp in range(warps):
            most_steps = max(most_steps, states[warp, _STEPS])
    return OK, 0, most_steps
