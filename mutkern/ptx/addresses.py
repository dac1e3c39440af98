"""Adds address checks to PTX, so that an illegal or misaligned access is reported instead of made.

A GPU exception destroys the worker's CUDA context, and can stall the driver for every process on the GPU. The
checks add no branch: a bad access is redirected to a harmless address, and its thread sets %mk_bad_access and
continues. They accept everything that a GPU might allow, so these are left to the hardware: local and
constant memory, bulk copies, and addresses outside the arena.
"""

import re
from collections.abc import Iterable

from mutkern.ptx.syntax import IDENTIFIER, Function, Module, element_bytes, split_instruction

# The arena is this many windows of addresses. A tensor's copy is mapped at the end of one.
WINDOWS, WINDOW_BYTES = 32, 2**38
SINK_BYTES = 32  # the widest access
_ADDRESS_BITS = 57  # no host or GPU has more

# The code that inserts the checks must set four of these. %mk_arena is the start of the arena, %mk_lowest the
# offset in a window below which nothing is mapped, %mk_sink the address to which bad accesses are redirected,
# and %mk_last the last byte of shared memory.
REGISTERS = (
    ".reg .b64 %mk_arena, %mk_lowest, %mk_sink, %mk_far, %mk_place, %mk_bits;",
    ".reg .b32 %mk_last, %mk_wanted, %mk_near, %mk_wrong;",
    ".reg .pred %mk_wild, %mk_unused;",
)

_ADDRESS = re.compile(r"\[\s*([\w$%]+)\s*(?:\+\s*(-?\w+)\s*)?\]")
_SHARED = {"shared", "shared::cta"}
_UNCHECKED = {"shared::cluster", "local", "const", "param", "param::entry", "param::func", "async", "bulk"}


class AddressChecks:
    """Generates the address checks for the instructions of one function."""

    def __init__(self, module: Module, function: Function) -> None:
        declared = function.variables(".shared", ".local", ".global")
        self._symbols = {variable.name for variable in (*module.variables, *declared)}
        declarations = (line for line in function.body or () if re.match(r"\.reg\s*\.pred\b", line))
        self._predicates = {name for line in declarations for name in IDENTIFIER.findall(line)}

    def with_check(self, statement: str) -> list[str]:
        """Returns the instruction, preceded by any check that it needs."""
        guard, opcode, operands = split_instruction(statement)
        name, *modifiers = opcode.split(".")
        references, is_shared = list(_ADDRESS.finditer(operands)), not _SHARED.isdisjoint(modifiers)
        record_error = f"{'@' + guard if guard else ''} or.b32 %mk_bad_access, %mk_bad_access, %mk_wrong;"
        clear_if_unused = "@%mk_unused mov.u32 %mk_wrong, 0;"
        if name == "cp" and modifiers[1:2] in (["ca"], ["cg"]) and len(references) == 2:
            size, *rest = (word.strip() for word in operands[references[1].end() :].split(",")[1:])
            rest = rest[: len(rest) - ("L2::cache_hint" in modifiers)]
            unread = [self._reads_nothing(rest[0]), clear_if_unused] if rest else []
            target = self._shared(references[0], int(size, 0))
            source = self._global(references[1], int(size, 0))
            checks = [*target, record_error, *source, *unread, record_error]
            registers = ["%mk_near", "%mk_far"]
        elif len(references) != 1 or not _UNCHECKED.isdisjoint(modifiers):
            return [statement]
        elif name in ("ldmatrix", "stmatrix") and is_shared and "m8n8" in modifiers:
            rows = 8 * _count(modifiers, "x")  # a lane gives the address of each
            idle = ["mov.u32 %mk_wanted, %laneid;", f"setp.ge.u32 %mk_unused, %mk_wanted, {rows};"]
            checks = [*self._shared(references[0], 16), *idle, clear_if_unused, record_error]
            registers = ["%mk_near"]
        elif name in ("ld", "ldu", "st", "atom", "red") and (item := element_bytes(opcode)):
            if not is_shared and references[0][1] in self._symbols:  # mov would not give a generic address
                return [statement]
            check, register = (self._shared, "%mk_near") if is_shared else (self._global, "%mk_far")
            checks = [*check(references[0], item * _count(modifiers, "v")), record_error]
            registers = [register]
        else:
            return [statement]
        return [*checks, _ADDRESS.sub(lambda _: f"[{registers.pop(0)}]", statement)]

    def _shared(self, reference: re.Match[str], size: int) -> Iterable[str]:
        """PTX that puts the nearest legal address in %mk_near, and sets %mk_wrong if it differs."""
        base, offset = reference.groups("0")
        # A register may have 64 bits, and only cvt can truncate it.
        read = "mov.u32" if base in self._symbols or base[0].isdigit() else "cvt.u32.u32"
        return (
            f"{read} %mk_wanted, {base};",
            f"add.s32 %mk_wanted, %mk_wanted, {offset};",
            "min.u32 %mk_near, %mk_wanted, %mk_last;",
            f"and.b32 %mk_near, %mk_near, {-size};",
            "xor.b32 %mk_wrong, %mk_near, %mk_wanted;",
        )

    def _global(self, reference: re.Match[str], size: int) -> Iterable[str]:
        """PTX that puts a global or generic address in %mk_far.

        For a bad address it puts the sink's address there instead, and sets %mk_wrong.
        """
        base, offset = reference.groups("0")
        return (
            f"mov.u64 %mk_far, {base};",
            f"add.s64 %mk_far, %mk_far, {offset};",
            "sub.s64 %mk_place, %mk_far, %mk_arena;",
            f"setp.lt.u64 %mk_wild, %mk_place, {WINDOWS * WINDOW_BYTES};",
            f"and.b64 %mk_place, %mk_place, {WINDOW_BYTES - 1};",
            "setp.lt.and.u64 %mk_wild, %mk_place, %mk_lowest, %mk_wild;",
            f"and.b64 %mk_bits, %mk_far, {size - 1 - 2**_ADDRESS_BITS};",
            "setp.ne.or.u64 %mk_wild, %mk_bits, 0, %mk_wild;",
            "selp.b64 %mk_far, %mk_sink, %mk_far, %mk_wild;",
            "selp.b32 %mk_wrong, 1, 0, %mk_wild;",
        )

    def _reads_nothing(self, operand: str) -> str:
        """PTX that sets %mk_unused if a cp.async reads nothing.

        The operand is the number of bytes to read, or a predicate that says to read none.
        """
        if {operand, operand.rstrip("0123456789")} & self._predicates:
            return f"mov.pred %mk_unused, {operand};"
        return f"setp.eq.u32 %mk_unused, {operand}, 0;"


def _count(modifiers: list[str], letter: str) -> int:
    return next((int(word[1:]) for word in modifiers if word[:1] == letter and word[1:].isdigit()), 1)
