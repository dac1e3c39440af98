"""What a warp does before and after it waits at a barrier other than a plain `bar.sync 0`."""

from mutkern.device.simulator import layout
from mutkern.device.simulator.instruction import Instruction, defines
from mutkern.device.simulator.lanes import PRED, U32, constant


@defines("bar", "barrier", floating=False)
def barrier(op: Instruction) -> None:
    op.take("cta")
    op.take("aligned")
    mode = op.require("sync", "arrive", "red")
    vote = op.require("popc", "and", "or") if mode == "red" else None
    # `and` counts the lanes that vote against.
    if op.take("passed"):  # the decoder adds a second row with this modifier
        votes = op.read_internal(layout.BARRIER_VOTES)
        op.write(votes if vote == "popc" else votes > 0 if vote == "or" else votes.equals(0))
        return
    zero, operands = constant(op.builder, U32, 0), range(op.operand_count)
    if vote:
        chosen = op.read(operands[-1], PRED)
        op.write_internal(layout.BARRIER_VOTES, (~chosen if vote == "and" else chosen).to(U32))
        operands = operands[1:-1]
    name, threads, *_ = *(op.read(operand, U32) for operand in operands), zero
    op.fail_if((op.active & ((threads & 31) > 0)).any(), layout.ILLEGAL_INSTRUCTION)
    op.write_internal(layout.BARRIER_NAME, name & layout.BARRIER_NAMES - 1)
    op.write_internal(layout.BARRIER_THREADS, threads)
    op.write_internal(layout.BARRIER_ONLY_ARRIVES, zero + (mode == "arrive"))
