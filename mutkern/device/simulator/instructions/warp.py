"""Exchanges between the lanes of a warp. The scheduler gathers the member lanes before these run."""

from __future__ import annotations

from mutkern.device.simulator.instruction import Instruction, defines
from mutkern.device.simulator.instructions.memory import gather
from mutkern.device.simulator.lanes import PRED, S32, U32, U64, broadcast, where


@defines("shfl", floating=False)
def shuffle(op: Instruction) -> None:
    op.require("sync")
    mode, builder = op.require("up", "down", "bfly", "idx"), op.builder
    lane, distance, control = op.lane.to(S32), op.read(2, S32) & 31, op.read(3, S32)
    segment = control >> 8 & 31
    bound = lane & segment | control & 31 & ~segment
    source = {
        "up": lane - distance,
        "down": lane + distance,
        "bfly": lane ^ distance,
        "idx": lane & segment | distance & ~segment,
    }[mode]
    in_range = source >= bound if mode == "up" else source <= bound
    # PTX leaves a read from a lane that is not taking part undefined. A GPU gives zero.
    values = builder.alloca(U32.vector)
    builder.store(where(op.active, op.read(1, U32), 0).value, values)
    start = broadcast(builder, U64, builder.ptrtoint(values, U64.element))
    op.write(gather(start + (where(in_range, source, lane) * 4).to(U64), U32, op.active))
    if op.part_count(0) == 2:
        op.write(in_range, 1)


@defines("vote", floating=False)
def vote(op: Instruction) -> None:
    op.require("sync")
    mode = op.require("all", "any", "uni", "ballot")
    members = broadcast(op.builder, U32, op.active.ballot()) & op.read(2, U32)
    ayes = broadcast(op.builder, U32, op.read(1, PRED).ballot()) & members
    unanimous, nobody = ayes.equals(members), ayes.equals(0)
    op.write({"all": unanimous, "any": ~nobody, "uni": unanimous | nobody, "ballot": ayes}[mode])


@defines("activemask", floating=False)
def active_mask(op: Instruction) -> None:
    op.write(broadcast(op.builder, U32, op.active.ballot()))
