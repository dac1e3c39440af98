"""Loads and stores."""

from mutkern.device.simulator import layout
from mutkern.device.simulator.access import ABSOLUTE_SPACES, SPACE_REGIONS, checked_access, gather, scatter
from mutkern.device.simulator.in_bounds import load_in_bounds, store_in_bounds
from mutkern.device.simulator.instruction import Instruction, defines
from mutkern.device.simulator.lanes import PRED, U32, U64, Lanes, constant, where


@defines("ld", "ldu")
def load(op: Instruction) -> None:
    type, count = op.bits_type(), _vector_length(op, 0)

    def access(lanes: Lanes, host: Lanes) -> None:
        for i in range(count):
            op.write(gather(host + i * type.bits // 8, type, lanes), i, lanes)

    load_in_bounds(op, type, count)
    checked_access(op, 1, count * type.bits // 8, access, writes=False)


@defines("st")
def store(op: Instruction) -> None:
    type, count = op.bits_type(), _vector_length(op, 1)
    held = op.take("held")  # the decoder adds this modifier; see held_stores
    if held and (type.bits, count) != (32, 1):
        raise op.unsupported()

    def access(lanes: Lanes, host: Lanes) -> None:
        for i, word in enumerate((host, host >> 32, gather(host, U32, lanes)) if held else ()):
            op.write_internal(layout.PENDING_DATA + i, word.to(U32), lanes)
        for i in range(count):
            scatter(host + i * type.bits // 8, op.read(1, type, i), lanes)

    if not held:
        store_in_bounds(op, type, count)
    checked_access(op, 0, count * type.bits // 8, access, writes=True)


@defines("cp")
def start_async_copy(op: Instruction) -> None:
    """Reads the source of a cp.async into internal registers. The scheduler writes it later."""
    for choices in (("async",), ("ca", "cg"), ("shared", "shared::cta"), ("global",)):
        op.require(*choices)
    size = int(op.require("4", "8", "16"))  # the decoder has added it to the opcode
    wanted = constant(op.builder, U32, size)
    if op.operand_count > 3 + ("L2::cache_hint" in op.modifiers):
        wanted = where(op.read(3, PRED), 0, wanted) if op.is_predicate(3) else op.read(3, U32).at_most(size)
    for word in range(size // 4):
        op.write_internal(layout.PENDING_DATA + word, wanted.like(0))

    def read(lanes: Lanes, host: Lanes) -> None:
        for word in range(size // 4):
            live = lanes & (wanted > 4 * word)
            kept = wanted.like(-1) >> ((wanted.like(4 * word + 4) - wanted.at_most(4 * word + 4)) * 8 & 31)
            op.write_internal(layout.PENDING_DATA + word, gather(host + 4 * word, U32, live) & kept, live)

    reading = op.active & (wanted > 0)
    with op.builder.if_then(reading.any()):
        checked_access(op, 1, size, read, writes=False, space="global", lanes=reading, extent=wanted + 3 & ~3)
    checked_access(op, 0, size, lambda lanes, host: None, writes=True, space="shared")
    op.write_internal(layout.PENDING_ADDRESS, op.read(0, U32, 0) + op.read(0, U32, 1))


@defines("createpolicy", floating=False)
def cache_policy(op: Instruction) -> None:
    op.modifiers.clear()  # there is no cache
    op.write(constant(op.builder, U64, 0))


@defines("cvta", floating=False)
def convert_address(op: Instruction) -> None:
    window = SPACE_REGIONS.get(op.require(*SPACE_REGIONS, *ABSOLUTE_SPACES), 0) << layout.REGION_BITS
    (address,) = op.sources(op.bits_type())
    op.write(address - window if op.take("to") else address + window)


@defines("isspacep", floating=False)
def is_in_space(op: Instruction) -> None:
    space = op.require(*SPACE_REGIONS, "global")
    region = op.read(1, U64) + (1 << layout.REGION_BITS - 1) >> layout.REGION_BITS
    windows = region.equals(layout.SHARED) | region.equals(layout.LOCAL)
    op.write(~windows if space == "global" else region.equals(SPACE_REGIONS[space]))


@defines("membar", "fence", "nanosleep", "prefetch", "prefetchu", "applypriority", "discard", "pmevent")
def no_effect(op: Instruction) -> None:
    op.modifiers.clear()


@defines("trap")
def trap(op: Instruction) -> None:
    op.fail_if(op.active.any(), layout.TRAPPED)


def _vector_length(op: Instruction, operand: int) -> int:
    length = int((op.take("v2", "v4") or "v1")[1])
    if length != op.part_count(operand):
        raise op.unsupported()
    return length
