"""Rewrites PTX that has no handler of its own as instructions that do."""

import itertools
import re
from collections.abc import Iterator

from mutkern.device.base import SIMULATED_MULTIPROCESSORS
from mutkern.device.simulator import layout
from mutkern.ptx import syntax

_LANE_BIT = "shl.b32 %lanemask_eq, 1, %laneid;"
_BELOW = f"{_LANE_BIT} sub.u32 %lanemask_lt, %lanemask_eq, 1;"
_UP_TO = f"{_BELOW} or.b32 %lanemask_le, %lanemask_lt, %lanemask_eq;"
# The special registers that the scheduler does not set. A kernel that reads one starts by computing it.
_COMPUTED = {
    "%lanemask_eq": _LANE_BIT,
    "%lanemask_lt": _BELOW,
    "%lanemask_le": _UP_TO,
    "%lanemask_ge": f"{_BELOW} not.b32 %lanemask_ge, %lanemask_lt;",
    "%lanemask_gt": f"{_UP_TO} not.b32 %lanemask_gt, %lanemask_le;",
    "%smid": "mad.lo.u32 %smid, %ctaid.z, %nctaid.y, %ctaid.y; mad.lo.u32 %smid, %smid, %nctaid.x, %ctaid.x; "
    f"rem.u32 %smid, %smid, {SIMULATED_MULTIPROCESSORS};",
    "%nsmid": f"mov.u32 %nsmid, {SIMULATED_MULTIPROCESSORS};",
    "%nwarpid": "mov.u32 %nwarpid, 48;",
    # Cooperative groups keep the barriers of tiles of several warps in the system's part of shared memory.
    "%reserved_smem_offset_1": f"mov.u32 %reserved_smem_offset_1, {layout.RESERVED_SHARED_BYTES // 4};",
    # The two halves of the address of a grid's barrier, for `grid.sync()`.
    "%envreg1": f"mov.u32 %envreg1, {layout.PARAMETERS << layout.REGION_BITS - 32};",
    "%envreg2": f"mov.u32 %envreg2, {layout.GRID_BARRIER};",
}
_ARRIVE_ON_COPY = "cp.async.mbarrier.arrive"
_READS_COMPUTED = re.compile(f"({'|'.join(_COMPUTED)})\\b")


def lower(body: tuple[str, ...]) -> tuple[str, ...]:
    text = "".join(body)
    used = dict.fromkeys(_READS_COMPUTED.findall(text))
    start = dict.fromkeys(f"{part.strip()};" for name in used for part in _COMPUTED[name].split(";")[:-1])
    declaration = [f".reg .b32 {', '.join(_COMPUTED)};"] if used else []
    if ".branchtargets" in text:
        body = tuple(_without_jump_tables(body))
    if _ARRIVE_ON_COPY in text:
        body = tuple(_without_arrivals_on_copies(body))
    return (*declaration, *start, *body)


def _without_arrivals_on_copies(body: tuple[str, ...]) -> Iterator[str]:
    """Makes a thread's copies land at once, where they would hold up an mbarrier until they do."""
    for statement in body:
        if _ARRIVE_ON_COPY not in statement:
            yield statement
            continue
        guard, opcode, address = syntax.split_instruction(statement)
        guard = guard and f"@{guard} "
        yield f"{guard}cp.async.wait_all;"
        if ".noinc" in opcode:
            yield f"{guard}mbarrier.arrive{opcode.partition('.noinc')[2]} _, {address};"


def _without_jump_tables(body: tuple[str, ...]) -> Iterator[str]:
    """Turns each `brx.idx`, which a large `switch` compiles to, into a branch for each case."""
    tables = {
        syntax.label_of(label): statement.removeprefix(".branchtargets").rstrip(";").split(",")
        for label, statement in itertools.pairwise(body)
        if statement.startswith(".branchtargets")
    }
    for statement in body:
        guard, opcode, operands = syntax.split_instruction(statement) if "brx.idx" in statement else ("",) * 3
        if opcode.startswith("brx.idx"):
            index, table = map(str.strip, operands.split(","))
            yield from ("{", ".reg .pred %is_case;")
            for case, target in enumerate(tables[table]):
                compare = f"setp.eq{'.and' if guard else ''}.u32 %is_case, {index}, {case}"
                yield from (
                    f"{compare}, {guard};" if guard else f"{compare};",
                    f"@%is_case bra {target.strip()};",
                )
            yield from (f"@{guard} trap;" if guard else "trap;", "}")
        elif not statement.startswith(".branchtargets"):
            yield statement
