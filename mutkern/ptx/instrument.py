"""Instruments PTX so that a wrong kernel is safe and repeatable on a real GPU.

The added code limits loops, catches most crashes before they become GPU exceptions, fills shared memory and
can delay warps. One global variable, the control block, sets all this at run time. So a kernel is assembled
once for both the witness search and the checker.
"""

import re
import struct
from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mutkern.ptx import addresses, outcomes
from mutkern.ptx.hopper import block, layout
from mutkern.ptx.hopper.guards import Guards
from mutkern.ptx.syntax import (
    Function,
    Module,
    PtxError,
    is_instruction,
    label_of,
    parse_variable,
    split_instruction,
)

CONTROL_SYMBOL = "mutkern_control"
# The fields of the control block: the step limit, the largest step count of a thread, whether the limit was
# reached, the fill word, each warp's delay in nanoseconds, the arena's start, the lowest legal address in
# each of its windows and outside it, and the sink, to which bad accesses are redirected.
_CONTROL = struct.Struct(f"<QQII32IQ{addresses.WINDOWS + 1}Q24x{addresses.SINK_BYTES}x")
CONTROL_SIZE = _CONTROL.size
_HAS_STOPPED, _FILL_WORD, _DELAYS = (f"{CONTROL_SYMBOL}+{offset}" for offset in (16, 20, 24))
BAD_ADDRESS = outcomes.CRASHES[outcomes.BAD_ADDRESS]
_NOTHING_LEGAL, _NULL_PAGE_BYTES = 2**64 - 1, 2**20

# In a cluster, a shared address includes the rank of its block. %mk_base is the block's first address.
_COUNTER = f"""\
.reg .b64 %mk_steps, %mk_limit, %mk_result;
.reg .b32 %mk_bad_access, %mk_base;
.reg .pred %mk_stop;
mov.u32 %mk_base, mutkern_dynamic;
and.b32 %mk_base, %mk_base, {~layout.OFFSET_MASK};
mov.u64 %mk_steps, 0;
mov.u32 %mk_bad_access, 0;
ld.global.u64 %mk_limit, [{CONTROL_SYMBOL}];""".splitlines()

_BOUNDS = f"""\
ld.global.u64 %mk_arena, [{CONTROL_SYMBOL}+152];
mov.u64 %mk_sink, {CONTROL_SYMBOL};
add.u64 %mk_limits, %mk_sink, 160;
add.u64 %mk_sink, %mk_sink, {CONTROL_SIZE - addresses.SINK_BYTES};
cvta.global.u64 %mk_sink, %mk_sink;
mov.u32 %mk_last, mutkern_dynamic;
mov.u32 %mk_wanted, %dynamic_smem_size;
add.u32 %mk_last, %mk_last, %mk_wanted;
sub.u32 %mk_last, %mk_last, 1;""".splitlines()

_THREAD = """\
.reg .b32 %mk_a, %mk_b, %mk_thread, %mk_threads, %mk_end, %mk_delay;
.reg .b64 %mk_slot, %mk_table;
.reg .pred %mk_delayed;
mov.u32 %mk_thread, %tid.z;
mov.u32 %mk_threads, %ntid.z;
mov.u32 %mk_a, %ntid.y;
mov.u32 %mk_b, %tid.y;
mad.lo.u32 %mk_thread, %mk_thread, %mk_a, %mk_b;
mul.lo.u32 %mk_threads, %mk_threads, %mk_a;
mov.u32 %mk_a, %ntid.x;
mov.u32 %mk_b, %tid.x;
mad.lo.u32 %mk_thread, %mk_thread, %mk_a, %mk_b;
mul.lo.u32 %mk_threads, %mk_threads, %mk_a;""".splitlines()

_EXIT_IF_STOPPED = f"""\
ld.volatile.global.u32 %mk_a, [{_HAS_STOPPED}];
setp.ne.u32 %mk_stop, %mk_a, 0;
@%mk_stop exit;""".splitlines()

# Shared memory keeps what the last kernel on that multiprocessor left there, which may be another
# mutant's data. The dynamic part comes last, so its end is the end of the block's allocation.
_FILL = f"""\
mov.u32 %mk_end, mutkern_dynamic;
mov.u32 %mk_a, %dynamic_smem_size;
add.u32 %mk_end, %mk_end, %mk_a;
ld.global.u32 %mk_b, [{_FILL_WORD}];
mad.lo.u32 %mk_a, %mk_thread, 4, %mk_base;
$mk_fill:
setp.ge.u32 %mk_stop, %mk_a, %mk_end;
@%mk_stop bra $mk_filled;
st.volatile.shared.u32 [%mk_a], %mk_b;
mad.lo.u32 %mk_a, %mk_threads, 4, %mk_a;
bra $mk_fill;
$mk_filled:
barrier.sync 0;""".splitlines()

_LOAD_DELAY = f"""\
shr.u32 %mk_a, %mk_thread, 5;
mov.u64 %mk_table, {CONTROL_SYMBOL};
mad.wide.u32 %mk_slot, %mk_a, 4, %mk_table;
ld.global.u32 %mk_delay, [%mk_slot+24];
setp.ne.u32 %mk_delayed, %mk_delay, 0;""".splitlines()

_DELAY = "@%mk_delayed nanosleep.u32 %mk_delay;"


def _report_result(guard: str = "") -> list[str]:
    return [
        "setp.ne.u32 %mk_stop, %mk_bad_access, 0;",
        f"selp.b64 %mk_result, {outcomes.BAD_ADDRESS:#x}, %mk_steps, %mk_stop;",
        f"{guard} red.global.max.u64 [{CONTROL_SYMBOL}+8], %mk_result;",
    ]


_STOP_EARLY = [
    "$mk_trap:",
    f"mov.u64 %mk_steps, {outcomes.TRAPPED:#x};",
    "$mk_stop_early:",
    *_report_result(),
    f"st.volatile.global.u32 [{_HAS_STOPPED}], 1;",
    "exit;",
]


def pack_control(
    step_limit: int,
    fill: int,
    delays: Sequence[int],
    arena: int = 0,
    mapped: Sequence[int] = (),
    allows_other_memory: bool = True,
) -> bytes:
    """The control block for one launch. `mapped` has the bytes at the end of each window that may be used."""
    each_warp = [*delays, *[0] * (32 - len(delays))]
    sizes = [*mapped, *[0] * addresses.WINDOWS][: addresses.WINDOWS]
    lowest = [arena + (window + 1) * addresses.WINDOW_BYTES - size for window, size in enumerate(sizes)]
    outside = _NULL_PAGE_BYTES if allows_other_memory else _NOTHING_LEGAL
    return _CONTROL.pack(step_limit, 0, 0, fill * 0x01010101, *each_warp, arena, *lowest, outside)


def unpack_control(data: bytes) -> tuple[int, bool, str | None]:
    """Returns the largest step count of a thread, whether the step limit was reached, and the crash.

    The crash is None if there was none. After a crash the other two values have no meaning.
    """
    _, steps, hit_limit, *_ = _CONTROL.unpack(data)
    if steps == outcomes.UNSUPPORTED:
        raise PtxError(f"mutkern can guard {layout.SLOTS} mbarriers in a block, each with a count below 2^14")
    return steps, bool(hit_limit), outcomes.CRASHES.get(steps)


def instrument(module: Module, checks_addresses: bool, in_place: bool = False) -> Module:
    """Adds the control block, step counters and prologue to a module, and optionally address checks.

    A kernel that uses Hopper's barriers, copies or clusters always gets the guards for those.
    """
    added = (
        parse_variable(f".visible .global .align 32 .b8 {CONTROL_SYMBOL}[{CONTROL_SIZE}]"),
        parse_variable(".extern .shared .align 16 .b8 mutkern_dynamic[]"),
    )
    rewrite = _guard_function if layout.is_guarded(module.text) else _instrument_function
    functions = tuple(
        f if f.body is None else rewrite(module, f, checks_addresses, in_place) for f in module.functions
    )
    return replace(module, variables=module.variables + added, functions=functions)


def _can_fill(module: Module, entry: Function) -> bool:
    """Tells whether the block owns all shared memory from its first address to the end of its dynamic part.

    On sm_10x and sm_11x, the first bytes are in use. Only sm_90 has guards for a cluster.
    """
    is_cluster = re.search(r"\.(explicitcluster|reqnctapercluster|blocksareclusters)\b", entry.head)
    has_tile_barriers = layout.uses_reserved_memory(module.text)  # those must start at zero
    excluded = r"sm_1\d\d" if is_cluster else r"sm_1[01]\d"
    return not (has_tile_barriers or re.match(excluded, module.target))


def _instrument_function(
    module: Module, function: Function, checks_addresses: bool, in_place: bool
) -> Function:
    checks = addresses.AddressChecks(module, function, in_place) if checks_addresses else None
    body = [*_COUNTER, *((*addresses.REGISTERS, *_BOUNDS, *checks.prologue()) if checks else ())]
    if function.is_entry:
        fill = _FILL if _can_fill(module, function) else ()
        body += (*_THREAD, *_EXIT_IF_STOPPED, *fill, *_LOAD_DELAY, _DELAY)
    for statement, loop_length in _statements(function):
        if not is_instruction(statement):
            body += checks.with_guard_bands(statement) if checks else [statement]
            continue
        guard, opcode, _ = split_instruction(statement)
        name, guard = opcode.partition(".")[0], guard and f"@{guard}"
        if loop_length:
            body += [
                f"add.u64 %mk_steps, %mk_steps, {loop_length};",
                "setp.gt.u64 %mk_stop, %mk_steps, %mk_limit;",
                "@%mk_stop bra $mk_stop_early;",
            ]
        elif name in ("ret", "exit"):
            body += _report_result(guard)
        body += checks.with_check(statement) if checks else [statement]
        if function.is_entry and name in ("bar", "barrier") and ".warp" not in opcode:
            body.append(_DELAY)
    return replace(function, body=(*body, *_STOP_EARLY))


def _guard_function(module: Module, function: Function, checks_addresses: bool, in_place: bool) -> Function:
    """The same for a Hopper kernel, none of whose threads may simply exit."""
    checks = addresses.AddressChecks(module, function, in_place, only_shared=not checks_addresses)
    guards = Guards(module, checks, _FILL_WORD)
    body = [*_COUNTER, *addresses.REGISTERS, *_BOUNDS, *checks.prologue()]
    body += (*_THREAD, *_LOAD_DELAY, *block.registers(_DELAYS))
    if function.is_entry:
        body += (*_FILL, *block.start(_HAS_STOPPED))
    for statement, loop_length in _statements(function):
        if not is_instruction(statement):
            if label_of(statement):
                guards.note_label()
            body += checks.with_guard_bands(statement)
            continue
        guard, opcode, _ = split_instruction(statement)
        name, guard = opcode.partition(".")[0], guard and f"@{guard}"
        if loop_length:
            body += block.count_steps(loop_length)
        elif name == "exit" or (name == "ret" and function.is_entry):
            statement = f"{guard} bra {block.LEAVE};".strip()
        elif name == "ret":
            body += (block.COUNT_LONGEST_WAIT, *_report_result(guard))
        body += guards.with_guard(statement)
    return replace(function, body=(*body, *block.ending(_report_result(), _HAS_STOPPED, module.text)))


def _statements(function: Function) -> Iterator[tuple[str, int]]:
    """Each statement, with traps as branches, and with the length of the loop that it closes, if any."""
    passed_labels = ChainMap[str, int]()  # inline assembly repeats its labels, each time in new braces
    for position, statement in enumerate((*(function.body or ()), "ret;")):
        length = 0
        if label := label_of(statement):
            passed_labels[label] = position
        elif statement in ("{", "}"):
            passed_labels = passed_labels.new_child() if statement == "{" else passed_labels.parents
        elif is_instruction(statement):
            guard, opcode, operands = split_instruction(statement)
            name = opcode.partition(".")[0]
            # Every loop has a branch to an earlier label.
            if name == "brx" or (name == "bra" and operands in passed_labels):
                length = position - passed_labels.get(operands, 0)
            elif name == "trap" or (name == "call" and operands.startswith("__assertfail")):
                statement = f"{guard and '@' + guard} bra $mk_trap;".strip()
        yield statement, length
