"""Makes a kernel safe and repeatable on a real GPU: bounded loops, known shared memory, optional delays.

All three are steered at run time through one global block, so a kernel is assembled once for
both the witness search and the checker.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import replace

from mutkern.ptx.syntax import Function, Module, is_label, parse_variable, split_instruction

CONTROL_SYMBOL = "mutkern_control"
# Step limit, most steps taken by a thread, limit reached, fill word, then nanoseconds for each warp.
_CONTROL = struct.Struct("<QQII32I")
CONTROL_SIZE = _CONTROL.size

_COUNTER = f"""\
.reg .b64 %mk_steps, %mk_limit;
.reg .pred %mk_stop;
mov.u64 %mk_steps, 0;
ld.global.u64 %mk_limit, [{CONTROL_SYMBOL}];""".splitlines()

# Shared memory keeps what the last kernel on that multiprocessor left there, which may be another
# mutant's data. The dynamic part comes last, so its end is the end of the block's allocation.
_PROLOGUE = f"""\
.reg .b32 %mk_a, %mk_b, %mk_thread, %mk_threads, %mk_end, %mk_delay;
.reg .b64 %mk_slot, %mk_table;
.reg .pred %mk_delayed;
ld.volatile.global.u32 %mk_a, [{CONTROL_SYMBOL}+16];
setp.ne.u32 %mk_stop, %mk_a, 0;
@%mk_stop exit;
mov.u32 %mk_thread, %tid.z;
mov.u32 %mk_threads, %ntid.z;
mov.u32 %mk_a, %ntid.y;
mov.u32 %mk_b, %tid.y;
mad.lo.u32 %mk_thread, %mk_thread, %mk_a, %mk_b;
mul.lo.u32 %mk_threads, %mk_threads, %mk_a;
mov.u32 %mk_a, %ntid.x;
mov.u32 %mk_b, %tid.x;
mad.lo.u32 %mk_thread, %mk_thread, %mk_a, %mk_b;
mul.lo.u32 %mk_threads, %mk_threads, %mk_a;
mov.u32 %mk_end, mutkern_dynamic;
mov.u32 %mk_a, %dynamic_smem_size;
add.u32 %mk_end, %mk_end, %mk_a;
ld.global.u32 %mk_b, [{CONTROL_SYMBOL}+20];
shl.b32 %mk_a, %mk_thread, 2;
$mk_fill:
setp.ge.u32 %mk_stop, %mk_a, %mk_end;
@%mk_stop bra $mk_filled;
st.volatile.shared.u32 [%mk_a], %mk_b;
mad.lo.u32 %mk_a, %mk_threads, 4, %mk_a;
bra $mk_fill;
$mk_filled:
barrier.sync 0;
shr.u32 %mk_a, %mk_thread, 5;
mov.u64 %mk_table, {CONTROL_SYMBOL};
mad.wide.u32 %mk_slot, %mk_a, 4, %mk_table;
ld.global.u32 %mk_delay, [%mk_slot+24];
setp.ne.u32 %mk_delayed, %mk_delay, 0;""".splitlines()

_DELAY = "@%mk_delayed nanosleep.u32 %mk_delay;"
_GIVE_UP = ["$mk_give_up:", f"st.volatile.global.u32 [{CONTROL_SYMBOL}+16], 1;", "exit;"]


def pack_control(step_limit: int, fill: int, delays: Sequence[int]) -> bytes:
    return _CONTROL.pack(step_limit, 0, 0, fill * 0x01010101, *delays, *[0] * (32 - len(delays)))


def unpack_control(data: bytes) -> tuple[int, bool]:
    """The most steps that a thread took, and whether one reached the limit."""
    _, steps, gave_up, *_ = _CONTROL.unpack(data)
    return steps, bool(gave_up)


def instrument(module: Module) -> Module:
    added = (
        parse_variable(f".visible .global .align 8 .b8 {CONTROL_SYMBOL}[{CONTROL_SIZE}]"),
        parse_variable(".extern .shared .align 16 .b8 mutkern_dynamic[]"),
    )
    functions = tuple(_instrument_function(function) for function in module.functions)
    return replace(module, variables=module.variables + added, functions=functions)


def _instrument_function(function: Function) -> Function:
    if function.body is None:
        return function
    body = [*_COUNTER, *((*_PROLOGUE, _DELAY) if function.is_entry else ())]
    passed_labels: dict[str, int] = {}
    for position, statement in enumerate((*function.body, "ret;")):
        if is_label(statement):
            passed_labels[statement[:-1].strip()] = position
        if statement[-1] != ";" or statement[0] == ".":
            body.append(statement)
            continue
        guard, opcode, operands = split_instruction(statement)
        name = opcode.partition(".")[0]
        # Every cycle holds a branch to an earlier label. It is charged the length of its loop.
        if name == "brx" or (name == "bra" and operands in passed_labels):
            length = position - passed_labels.get(operands, 0)
            body += [
                f"add.u64 %mk_steps, %mk_steps, {length};",
                "setp.gt.u64 %mk_stop, %mk_steps, %mk_limit;",
                "@%mk_stop bra $mk_give_up;",
            ]
        elif name in ("ret", "exit"):
            body.append(f"{'@' + guard if guard else ''} red.global.max.u64 [{CONTROL_SYMBOL}+8], %mk_steps;")
        body.append(statement)
        if function.is_entry and name in ("bar", "barrier") and ".warp" not in opcode:
            body.append(_DELAY)
    return replace(function, body=(*body, *_GIVE_UP))
