"""Checks the matrices that wgmma reads from shared memory, with no branch that could split its warps."""

import math
import re

from mutkern.ptx.hopper.block import split_operands
from mutkern.ptx.hopper.layout import OFFSET_MASK
from mutkern.ptx.syntax import Function

_REGISTERS_PER_BLOCK = 2**16
_SPARE_REGISTERS = 40  # that a thread needs beside the operands of one wgmma


def with_checks(guard: str, opcode: str, operands: str) -> list[str]:
    """A descriptor that reaches beyond the block's memory is reported, and replaced by a harmless one."""
    values, words = split_operands(operands), opcode.split(".")
    columns = next(int(found[1]) for word in words if (found := re.fullmatch(r"m64n(\d+)k\d+", word)))
    described = [(1, 64), (2, columns)][values[1].startswith("{") :]
    transposes = values[8 if "sp" in words else 6 :] or ["0", "0"]  # only 16-bit matrices have these
    prefix, lines = guard and f"@{guard} ", list[str]()
    for (index, rows), is_transposed in zip(described, transposes, strict=False):
        safe = f"%mk_w{6 + index}"
        lines += f"""\
mov.b64 {safe}, {values[index]};
{_last_byte(safe, rows, bool(int(is_transposed, 0)))}
and.b32 %mk_r1, %mk_last, {OFFSET_MASK};
or.b32 %mk_r1, %mk_r1, 127;
setp.gt.u32 %mk_p0, %mk_r0, %mk_r1;
selp.b64 {safe}, 0, {safe}, %mk_p0;
selp.b32 %mk_r0, 1, 0, %mk_p0;
{prefix}or.b32 %mk_bad_access, %mk_bad_access, %mk_r0;""".splitlines()
        values[index] = safe
    return [*lines, f"{prefix}{opcode} {', '.join(values)};"]


def _last_byte(descriptor: str, rows: int, is_transposed: bool) -> str:
    """Puts the offset of a matrix's last byte in %mk_r0.

    A matrix consists of groups of eight lines, each as wide as its swizzle, or 16 bytes wide without one. The
    descriptor has the start and two strides between groups, in units of 16 bytes.
    """
    fields = f"""\
mov.b64 {{%mk_r1, %mk_r2}}, {descriptor};
bfe.u32 %mk_r0, %mk_r1, 0, 14;
bfe.u32 %mk_r3, %mk_r1, 16, 14;
bfe.u32 %mk_r4, %mk_r2, 0, 14;
shr.u32 %mk_r2, %mk_r2, 30;
setp.eq.u32 %mk_p0, %mk_r2, 0;
selp.b32 %mk_r2, 4, %mk_r2, %mk_p0;
shr.u32 %mk_r5, 256, %mk_r2;"""
    if is_transposed:
        groups = f"""\
shl.b32 %mk_r1, {2 * rows - 1}, %mk_r2;
shr.u32 %mk_r1, %mk_r1, 8;
selp.b32 %mk_r6, %mk_r4, %mk_r3, %mk_p0;
mad.lo.u32 %mk_r0, %mk_r1, %mk_r6, %mk_r0;
selp.b32 %mk_r6, %mk_r3, %mk_r4, %mk_p0;"""
    else:
        groups = f"mad.lo.u32 %mk_r0, %mk_r4, {rows // 8 - 1}, %mk_r0;\nselp.b32 %mk_r6, %mk_r3, 0, %mk_p0;"
    return f"""\
{fields}
{groups}
add.u32 %mk_r0, %mk_r0, %mk_r6;
mad.lo.u32 %mk_r0, %mk_r0, 16, 15;
mad.lo.u32 %mk_r0, %mk_r5, 7, %mk_r0;"""


def needs_setmaxnreg(entry: Function) -> bool:
    """Whether some wgmma needs more registers than a thread starts with.

    Otherwise setmaxnreg is dropped. It only saves spills, and it waits for warps that may have stopped.
    """
    widest = max(
        (s.partition("}")[0].count(",") + 1 for s in entry.body or () if "wgmma.mma" in s), default=0
    )
    limits = [int(found) for found in re.findall(r"\.maxnreg\s+(\d+)", entry.head)]
    for sizes in re.findall(r"\.(?:max|req)ntid\s+([\d, ]+)", entry.head):
        limits.append(_REGISTERS_PER_BLOCK // math.prod(map(int, sizes.split(","))))
    return widest + _SPARE_REGISTERS > min(limits, default=_REGISTERS_PER_BLOCK)
