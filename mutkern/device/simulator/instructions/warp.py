"""Exchanges between the lanes of a warp. The scheduler gathers the member lanes before these run."""

from collections.abc import Callable

from mutkern.device.simulator.instruction import Instruction, defines
from mutkern.device.simulator.instructions.atomic import INTEGER_UPDATES
from mutkern.device.simulator.lanes import PRED, S32, U32, WARP, Lanes, broadcast, where
from mutkern.device.simulator.layout import SHUFFLE_INPUT


@defines("shfl", floating=False)
def shuffle(op: Instruction) -> None:
    op.require("sync")
    mode = op.require("up", "down", "bfly", "idx")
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
    values = where(op.active, op.read(1, U32), op.read_internal(SHUFFLE_INPUT))
    op.write(values.permuted(where(in_range, source, lane)))
    if op.part_count(0) == 2:
        op.write(in_range, 1)


@defines("vote", floating=False)
def vote(op: Instruction) -> None:
    op.require("sync")
    mode = op.require("all", "any", "uni", "ballot")
    members = _members(op)
    votes = broadcast(op.builder, U32, op.read(1, PRED).ballot()) & members
    unanimous, nobody = votes.equals(members), votes.equals(0)
    op.write({"all": unanimous, "any": ~nobody, "uni": unanimous | nobody, "ballot": votes}[mode])


@defines("redux", floating=False)
def reduce(op: Instruction) -> None:
    op.require("sync")
    type, operation = op.bits_type(), op.require("add", "min", "max", "and", "or", "xor")
    lowest, highest = type.limits

    def combine(total: Lanes, value: Lanes, _: Lanes) -> Lanes:
        return INTEGER_UPDATES[operation](total, value)

    identity = {"min": highest, "max": lowest, "and": -1}.get(operation, 0)
    op.write(_over_members(op, op.read(1, type), op.read(1, type).like(identity), combine))


@defines("match", floating=False)
def match(op: Instruction) -> None:
    op.require("sync")
    mine = op.read(1, op.bits_type())
    alike = _over_members(
        op, mine, op.lane.like(0), lambda m, value, bit: where(mine.equals(value), m | bit, m)
    )
    if op.require("any", "all") == "any":
        op.write(alike)
        return
    unanimous = alike.equals(_members(op))
    op.write(where(unanimous, alike, 0))
    if op.part_count(0) == 2:
        op.write(unanimous, 1)


def _members(op: Instruction) -> Lanes:
    return broadcast(op.builder, U32, op.active.ballot()) & op.read(op.operand_count - 1, U32)


def _over_members(
    op: Instruction, values: Lanes, start: Lanes, combine: Callable[[Lanes, Lanes, Lanes], Lanes]
) -> Lanes:
    """Folds `combine` over the value and bit of each member lane. Each lane has its own member mask."""
    members, total = _members(op), start
    for lane in range(WARP):
        bit = members.like(1 << lane)
        total = where((members & bit) > 0, combine(total, values.from_lanes([lane] * WARP), bit), total)
    return total


@defines("activemask", floating=False)
def active_mask(op: Instruction) -> None:
    op.write(broadcast(op.builder, U32, op.active.ballot()))
