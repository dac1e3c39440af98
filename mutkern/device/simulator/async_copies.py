"""The queue of a warp's cp.async copies, from their issue until they land (arrive) in shared memory."""

from typing import Any

from numba import int64

from mutkern.device.simulator import jit
from mutkern.device.simulator.layout import PENDING_ADDRESS, SLOT_WORDS

_CAPACITY = 128  # if more copies are in flight, the oldest one lands
# A queue has a row for each copy: its lanes that have not landed, its size, the time at which it was
# issued, and for each lane its group, address and four words. The last row holds the queue's two ends,
# and the group that each lane is filling.
_LANES, _SIZE, _ISSUED, _GROUP = range(4)
_ADDRESS, _DATA = _GROUP + 32, _GROUP + 64
_FIRST, _END = range(2)
QUEUE_SHAPE = (_CAPACITY + 1, _DATA + 4 * 32)


@jit.inner
def clear(queue: Any) -> None:
    for column in range(_ADDRESS):
        queue[_CAPACITY, column] = 0


@jit.inner
def issue(queue: Any, shared: Any, registers: Any, lanes: int, size: int, time: int) -> None:
    ends = queue[_CAPACITY]
    if ends[_END] - ends[_FIRST] == _CAPACITY:
        _land(queue[ends[_FIRST] % _CAPACITY], shared, int64(-1))
        ends[_FIRST] += 1
    copy = queue[ends[_END] % _CAPACITY]
    ends[_END] += 1
    copy[_LANES], copy[_SIZE], copy[_ISSUED] = lanes, size, time
    for lane in range(32):
        copy[_GROUP + lane] = ends[_GROUP + lane]
    for i in range(5 * SLOT_WORDS):
        copy[_ADDRESS + i] = registers[PENDING_ADDRESS * SLOT_WORDS + i]


@jit.inner
def commit(queue: Any, lanes: int) -> None:
    for lane in range(32):
        queue[_CAPACITY, _GROUP + lane] += lanes >> lane & 1


@jit.inner
def wait(queue: Any, shared: Any, lanes: int, pending: int) -> None:
    """Lands all but the latest `pending` groups of these lanes. With -1, uncommitted copies land too."""
    ends = queue[_CAPACITY]
    for position in range(ends[_FIRST], ends[_END]):
        copy, due = queue[position % _CAPACITY], 0
        for lane in range(32):
            due |= (copy[_GROUP + lane] < ends[_GROUP + lane] - pending) << lane
        _land(copy, shared, due & lanes)
        ends[_FIRST] += position == ends[_FIRST] and copy[_LANES] == 0


@jit.inlined
def land_issued_by(queue: Any, shared: Any, time: int) -> None:
    ends = queue[_CAPACITY]
    while ends[_FIRST] < ends[_END] and queue[ends[_FIRST] % _CAPACITY, _ISSUED] <= time:
        _land(queue[ends[_FIRST] % _CAPACITY], shared, int64(-1))
        ends[_FIRST] += 1


@jit.inner
def _land(copy: Any, shared: Any, lanes: int) -> None:
    """Writes a copy to `shared`, which is an array of words. The handler has checked the addresses."""
    lanes &= copy[_LANES]
    copy[_LANES] &= ~lanes
    for lane in range(32):
        if lanes >> lane & 1:
            for word in range(copy[_SIZE] // 4):
                shared[copy[_ADDRESS + lane] // 4 + word] = copy[_DATA + 32 * word + lane]
