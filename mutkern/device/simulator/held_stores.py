"""Hides a block's stores from later blocks, unless a fence has published them.

The memory model allows this, and it reveals a missing `__threadfence`. A store takes effect at once, is
undone when its block ends, and is made again when the launch ends.
"""

from typing import Any

from numba import types
from numba.extending import intrinsic

from mutkern.device.simulator import jit
from mutkern.device.simulator.layout import PENDING_DATA, SLOT_WORDS

# The log has a row for each stored word: its host address, and the value that is not in memory at present.
# The last row holds two counts: the stores of blocks that have ended, and all stores. Stores beyond the
# capacity are not hidden.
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


@jit.inner
def record(log: Any, registers: Any, lanes: int) -> None:
    """Logs a store. Its handler has left the two halves of each address, and the old value, in registers."""
    for lane in range(32):
        if lanes >> lane & 1 and log[-1, _ALL] < len(log) - 1:
            pending, row = PENDING_DATA * SLOT_WORDS + lane, log[-1, _ALL]
            log[row, 0] = registers[pending + SLOT_WORDS]
            log[row, 0] = log[row, 0] * 2**32 + registers[pending]
            log[row, 1] = registers[pending + 2 * SLOT_WORDS]
            log[-1, _ALL] += 1


@jit.inner
def publish(log: Any) -> None:
    log[-1, _ALL] = log[-1, _ENDED]


@jit.inner
def end_block(log: Any) -> None:
    for row in range(log[-1, _ALL] - 1, log[-1, _ENDED] - 1, -1):
        log[row, 1] = _exchange(log[row, 0], log[row, 1])
    log[-1, _ENDED] = log[-1, _ALL]


@jit.inner
def end_launch(log: Any) -> None:
    for row in range(log[-1, _ALL]):
        _exchange(log[row, 0], log[row, 1])
