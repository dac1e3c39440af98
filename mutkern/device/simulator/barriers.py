"""Named barriers, barriers for part of a block, and those that count votes.

Before a warp waits at one, it leaves the barrier's operands in internal registers. They are zero at a plain
`bar.sync 0`, which is barrier 0 for the whole block.
"""

from typing import Any

from numba import int64

from mutkern.device.simulator import jit, layout, warps
from mutkern.device.simulator.warps import ACTIVE, ALIVE, ARRIVALS, CLOCK


@jit.inner
def _operand(state: Any, registers: Any, slot: int) -> int:
    """The value of an internal register in a waiting warp, or -1 if the warp does not wait."""
    for lane in range(32 if state[ACTIVE] == 0 else 0):
        if state[ALIVE] >> lane & 1:
            return int(int64(registers[slot * layout.SLOT_WORDS + lane]))
    return -1


@jit.inner
def _leave(state: Any, registers: Any, votes: int, time: int) -> None:
    for lane in range(32):
        for slot in (layout.BARRIER_NAME, layout.BARRIER_THREADS, layout.BARRIER_ONLY_ARRIVES):
            registers[slot * layout.SLOT_WORDS + lane] = 0
        registers[layout.BARRIER_VOTES * layout.SLOT_WORDS + lane] = votes
    state[CLOCK] = time
    warps.pass_barrier(state)


@jit.inner
def _release_one(states: Any, registers: Any, name: int) -> None:
    """Releases a barrier if enough warps have arrived. As on a GPU, a warp counts as 32 threads."""
    waiting, alive, threads, votes, latest, members = 0, 0, 0, 0, 0, 0
    arrivals = states[0, ARRIVALS + name]
    for warp in range(len(states)):
        state, own = states[warp], registers[warp]
        alive += state[ALIVE] != 0
        is_full = threads > 0 and 32 * (waiting + arrivals) >= threads
        if _operand(state, own, layout.BARRIER_NAME) == name and not is_full:
            threads, latest = _operand(state, own, layout.BARRIER_THREADS), max(latest, state[CLOCK])
            waiting, members = waiting + 1, members | 1 << warp
            for lane in range(32):
                votes += own[layout.BARRIER_VOTES * layout.SLOT_WORDS + lane] * (state[ALIVE] >> lane & 1)
    # A barrier does not wait for warps that have exited.
    if waiting and (waiting == alive or 0 < threads <= 32 * (waiting + arrivals)):
        states[0, ARRIVALS + name] = max(0, arrivals + waiting - threads // 32) if threads else 0
        for warp in range(len(states)):
            if members >> warp & 1:
                _leave(states[warp], registers[warp], int64(votes), int64(latest))


@jit.inner
def release(states: Any, registers: Any) -> None:
    """Lets go the warps of a block that need not wait any longer."""
    names = 0
    for warp in range(len(states)):
        state, own = states[warp], registers[warp]
        name = _operand(state, own, layout.BARRIER_NAME)
        if name >= 0:
            names |= 1 << name
            if _operand(state, own, layout.BARRIER_ONLY_ARRIVES):
                states[0, ARRIVALS + name] += 1
                _leave(state, own, int64(0), state[CLOCK])
    for name in range(layout.BARRIER_NAMES):
        if names >> name & 1:
            _release_one(states, registers, name)
