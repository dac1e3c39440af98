"""Hides a block's stores from the blocks after it, unless a fence has published them.

The memory model allows that, and it is how a missing `__threadfence` shows. Stores take effect at once,
and are taken back when the block ends.
"""

from __future__ import annotations

from typing import Any

from numba import njit, types
from numba.extending import intrinsic

from mutkern.device.simulator.layout import PENDING_DATA, SLOT_WORDS

# A log has a row for each stored word: its address on the host, and the value that is not in memory just now.
# The last row counts those of ended blocks, and all. Stores beyond the capacity are simply visible.
CAPACITY = 4096
_ENDED, _ALL = range(2)


@intrinsic
def _exchange(_: Any, address: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word = context.get_value_type(types.uint32)
        pointer = builder.inttoptr(values[0], word.as_pointer())
        old = builder.load(pointer)
        builder.store(builder.trunc(values[1], word), pointer)
        return old

    return types.uint32(types.int64, types.int64), emit


@njit(_nrt=False)
def record(log: Any, registers: Any, lanes: int) -> None:
    """The store's handler has staged the two halves of each checked address, and the old value."""
    for lane in range(32):
        if lanes >> lane & 1 and log[-1, _ALL] < len(log) - 1:
            pending, row = PENDING_DATA * SLOT_WORDS + lane, log[-1, _ALL]
            log[row, 0] = registers[pending + SLOT_WORDS]
            log[row, 0] = log[row, 0] * 2**32 + registers[pending]
            log[row, 1] = registers[pending + 2 * SLOT_WORDS]
            log[-1, _ALL] += 1


@njit(_nrt=False)
def publish(log: Any) -> None:
    log[-1, _ALL] = log[-1, _ENDED]


@njit(_nrt=False)
def end_block(log: Any) -> None:
    for row in range(log[-1, _ALL] - 1, log[-1, _ENDED] - 1, -1):
        log[row, 1] = _exchange(log[row, 0], log[row, 1])
    log[-1, _ENDED] = log[-1, _ALL]


@njit(_nrt=False)
def end_launch(log: Any) -> None:
    for row in range(log[-1, _ALL]):
        _exchange(log[row, 0], log[row, 1])
