"""Runs the blocks of a launch, and decides which warp goes next.

In the ordinary schedule a few blocks run side by side, each warp has a clock, and the one that is furthest
behind goes next. In the others, blocks run one after another and each warp runs to its next barrier.
The shuffled one also keeps diverged lanes apart, and hides stores that no fence has published.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import int64, uint32, uint64

from mutkern.device.simulator import async_copies, barriers, held_stores, jit, warps
from mutkern.device.simulator.layout import (
    BARRIER_DEADLOCK,
    HIGH,
    HOST,
    LOCAL,
    OK,
    SHARED,
    STEP_LIMIT,
    TOO_LONG,
    WAITS_FOR_BLOCKS,
)
from mutkern.device.simulator.warps import ACTIVE, ALIVE, CLOCK, POLLS, ROW, STEPS

ORDINARY, FORWARD, REVERSE, SHUFFLED = range(4)
SCHEDULES = {"ordinary": ORDINARY, "forward": FORWARD, "reverse": REVERSE, "shuffled": SHUFFLED}


class Timing(NamedTuple):
    """The parameters of the ordinary schedule, in ticks of one instruction.

    Each spread is the upper end of a uniform random delay. benchmarks/calibrate.py chose the values.
    """

    lead: int = 6  # how far a warp may get ahead of the others in one turn
    barrier_spread: int = 4  # between warps that leave a barrier
    load_time: int = 100
    load_spread: int = 10


# A turn is limited even in an adversarial schedule, so that a warp that polls a flag lets the others run.
_ADVERSARIAL_TURN, _NEVER = 2**20, 2**61
_STEPS_FOR_AN_ESTIMATE = 2**24
_WARP_BITS, _PLACE_BITS = 5, 15  # 32 warps in each of 1,024 blocks, which leaves 46 bits for a clock


@jit.inlined
def _random(generator: Any, bound: int) -> int:
    generator[0] = (generator[0] * 1103515245 + 12345) & 0x7FFFFFFFFFFF
    return int(int64(uint32(generator[0] >> 16) % uint32(bound)))


@jit.inner
def _arrange(order: Any, schedule: int, generator: Any) -> None:
    for i in range(len(order)):
        order[i] = len(order) - 1 - i if schedule == REVERSE else i
        if schedule == SHUFFLED:
            other = _random(generator, i + 1)
            order[i], order[other] = order[other], order[i]


@jit.inlined
def _turn(machine: Any, block: int, warp: int, until: int, load_time: int, copy_time: int) -> int:
    table, states, registers, regions, copies, scratch, log, limit, max_polls, _ = machine
    state, shared, frames = states[block, warp], regions[SHARED, HOST], regions[LOCAL, HOST]
    regions[SHARED, HOST] += block * scratch.strides[0]
    regions[LOCAL, HOST] += block * scratch.strides[0] + 32 * warp * regions[LOCAL, HIGH]
    status = warps.run_turn(
        table,
        state,
        registers[block, warp],
        regions.ctypes.data,
        copies[block, warp],
        scratch[block],
        log,
        until,
        load_time,
        copy_time,
    )
    regions[SHARED, HOST], regions[LOCAL, HOST] = shared, frames
    if status == OK and state[POLLS] > max_polls:
        return WAITS_FOR_BLOCKS
    return STEP_LIMIT if status == OK and state[STEPS] > limit else int(status)


@jit.inner
def _pass_barrier(machine: Any, block: int, spread: int, generator: Any) -> bool:
    """Releases a block's barrier if all its threads have reached it or exited.

    Returns whether any warp can run.
    """
    states, names_barriers, latest = machine[1][block], machine[-1], 0
    if names_barriers:
        barriers.release(states, machine[2][block])
    for state in states:
        if state[ACTIVE] != 0:
            return True
        latest = max(latest, state[CLOCK])
    if names_barriers:
        return False
    running = False
    for warp in range(len(states)):
        state = states[warp]
        warps.pass_barrier(state)
        state[CLOCK] = latest + _random(generator, spread + 1)
        running |= state[ACTIVE] != 0
    return running


@jit.inlined
def _rank(states: Any, block: int, warp: int) -> int:
    """Orders warps by their clocks, and then by their places. One that cannot run comes last."""
    place = block << _WARP_BITS | warp
    return int(
        states[block, warp, CLOCK] << _PLACE_BITS | place if states[block, warp, ACTIVE] != 0 else _NEVER
    )


@jit.inlined
def _set_rank(ranks: Any, leaf: int, rank: int) -> int:
    """Returns the lowest of all ranks. They are the leaves of a tree, whose nodes hold the lower child."""
    while leaf > 1:
        ranks[uint64(leaf)] = rank
        rank, leaf = min(rank, ranks[uint64(leaf ^ 1)]), leaf >> 1
    return rank


@jit.inner
def _set_ranks(ranks: Any, states: Any, block: int) -> int:
    lowest, first = _NEVER, len(ranks) // 2 + block * states.shape[1]
    for warp in range(states.shape[1]):
        lowest = _set_rank(ranks, first + warp, _rank(states, block, warp))
    return lowest


@jit.inner
def _run_ordinarily(machine: Any, ranks: Any, blocks: int, timing: Timing, generator: Any) -> tuple[int, int]:
    """Runs the resident blocks to their end. Returns the status, and the row of a failure.

    A turn has only a few instructions, so choosing the next warp must be quick.
    """
    states, count, first = machine[1], machine[1].shape[1], _NEVER
    for i in range(len(ranks)):
        ranks[i] = _NEVER
    for block in range(blocks):
        for warp in range(count):
            states[block, warp, CLOCK] = _random(generator, timing.barrier_spread + 1)
        first = _set_ranks(ranks, states, block)
    while first != _NEVER:
        block, warp = (first & (1 << _PLACE_BITS) - 1) >> _WARP_BITS, first & (1 << _WARP_BITS) - 1
        leaf = (len(ranks) >> 1) + block * count + warp
        second = _set_rank(ranks, leaf, int64(_NEVER))
        until = min((second >> _PLACE_BITS) + timing.lead, (first >> _PLACE_BITS) + _ADVERSARIAL_TURN)
        latency = timing.load_time + _random(generator, timing.load_spread + 1)
        status = _turn(machine, block, warp, until, latency, latency)
        if status != OK:
            return status, states[block, warp, ROW]
        if states[block, warp, ACTIVE] != 0:
            own = _rank(states, block, warp)
            _set_rank(ranks, leaf, own)
            first = min(own, second)
        else:
            _pass_barrier(machine, block, timing.barrier_spread, generator)
            first = _set_ranks(ranks, states, block)
    return OK, 0


@jit.inner
def _run_adversarially(machine: Any, order: Any, schedule: int, generator: Any) -> tuple[int, int]:
    states, zero = machine[1][0], int64(0)
    # An asynchronous copy lands at once in the forward schedule, and otherwise only when it is waited for.
    copy_time = 0 if schedule == FORWARD else _NEVER
    while _pass_barrier(machine, zero, zero, generator):
        _arrange(order, schedule, generator)
        for warp in order:
            until = states[warp, CLOCK] + _ADVERSARIAL_TURN
            status = _turn(machine, zero, warp, until, zero, copy_time)
            if status != OK:
                return status, states[warp, ROW]
    return OK, 0


@jit.entry_point
def run_grid(
    table: Any,
    registers: Any,
    regions: Any,
    scratch: Any,
    fill: int,
    shape: Any,
    schedule: int,
    timing: Timing,
    seed: int,
    limit: int,
    total_limit: float,
    max_polls: float,
    names_barriers: bool,
    zeroed_words: int,
) -> tuple[int, int, int]:
    """Runs all blocks. Returns the status, the row of a failure, and the largest step count of a warp.

    If the first blocks show that all warps together would take more than `total_limit` steps, the status is
    TOO_LONG and the step count is that estimate. If a warp polls an address more than `max_polls` times in
    vain, the status is WAITS_FOR_BLOCKS.

    `registers` and `scratch` have a row for each resident block. `scratch` is the shared and local memory
    in words, which each block finds filled with the byte `fill`, apart from the first `zeroed_words`.
    """
    resident, count = registers.shape[:2]
    states = np.empty((resident, count, warps.STATE_SIZE), np.int64)
    copies = np.empty((resident, count, *async_copies.QUEUE_SHAPE), np.int64)
    log = np.zeros((held_stores.CAPACITY + 1 if schedule == SHUFFLED else 1, 2), np.int64)
    machine = (table, states, registers, regions, copies, scratch, log, limit, max_polls, names_barriers)
    generator, order = np.full(1, seed), np.empty(count, np.int64)
    leaves = 1
    while leaves < resident * count:
        leaves *= 2
    ranks = np.empty(2 * leaves, np.int64)
    blocks = np.empty(shape[0] * shape[1] * shape[2], np.int64)
    _arrange(blocks, schedule, generator)
    max_steps, total = 0, 0
    for first in range(0, len(blocks), resident):
        wave = blocks[first : first + resident]
        for slot, block in enumerate(wave):
            for i in range(scratch.shape[1]):
                scratch[slot, i] = fill * 0x01010101 * (i >= zeroed_words)
            for warp in range(count):
                warps.start(
                    states[slot, warp], registers[slot, warp], warp, block, shape, schedule == SHUFFLED
                )
                async_copies.clear(copies[slot, warp])
        if schedule == ORDINARY:
            status, row = _run_ordinarily(machine, ranks, len(wave), timing, generator)
        else:
            status, row = _run_adversarially(machine, order, schedule, generator)
        if status != OK:
            return status, row, max_steps
        held_stores.end_block(log)
        for slot in range(len(wave)):
            for warp in range(count):
                if states[slot, warp, ALIVE] != 0:
                    return BARRIER_DEADLOCK, warps.waiting_row(states[slot, warp]), max_steps
                max_steps = max(max_steps, states[slot, warp, STEPS])
                total += states[slot, warp, STEPS]
        expected = total / (first + len(wave)) * len(blocks)
        if total > _STEPS_FOR_AN_ESTIMATE and expected > total_limit:
            return TOO_LONG, 0, int(expected)
    held_stores.end_launch(log)
    return OK, 0, max_steps
