"""mbarrier: a barrier in shared memory, which `cuda::barrier` compiles to. A thread polls to wait for it."""

from mutkern.device.simulator.access import checked_access, gather, scatter
from mutkern.device.simulator.instruction import Instruction, defines
from mutkern.device.simulator.instructions.atomic import update_in_turn
from mutkern.device.simulator.lanes import U32, U64, Lanes, where

# The state is opaque. Here it holds the pending arrivals, then the expected ones, and the phase on top.
_COUNT_BITS, _PHASE = 20, 63
_COUNT = 2**_COUNT_BITS - 1


@defines("mbarrier", floating=False)
def memory_barrier(op: Instruction) -> None:
    action = op.require("init", "inval", "arrive", "arrive_drop", "test_wait", "pending_count")
    if action == "pending_count":
        op.write(op.read(1, U64) & _COUNT)
    elif action == "test_wait":
        _test(op)
    elif action.startswith("arrive"):
        _arrive(op, drops=action == "arrive_drop")
    else:
        count = op.read(1, U32).to(U64) & _COUNT if action == "init" else op.lane.to(U64).like(0)
        state = count << _COUNT_BITS | count
        checked_access(op, 0, 8, lambda lanes, host: scatter(host, state, lanes), writes=True)


def _test(op: Instruction) -> None:
    phase = op.read(2, U32).to(U64) & 1 if op.take("parity") else op.read(2, U64) >> _PHASE

    def access(lanes: Lanes, host: Lanes) -> None:
        op.write((gather(host, U64, lanes) >> _PHASE).compare("!=", phase), lanes=lanes)

    checked_access(op, 1, 8, access, writes=False)


def _arrive(op: Instruction, drops: bool) -> None:
    op.take("noComplete")
    count = op.read(2, U32).to(U64) if op.operand_count > 2 else op.lane.to(U64).like(1)

    def update(old: Lanes) -> Lanes:
        state = old - (count << _COUNT_BITS | count if drops else count)
        return where((state & _COUNT).equals(0), (state | state >> _COUNT_BITS & _COUNT) ^ 1 << _PHASE, state)

    update_in_turn(op, 1, U64, update)
