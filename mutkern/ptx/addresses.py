"""Adds address checks to PTX, so that an illegal or misaligned access is reported instead of made.

A GPU exception destroys the worker's CUDA context, and can stall the driver for every process on the GPU. The
checks add no branch: a bad access is redirected to a harmless address, and its thread sets %mk_bad_access and
continues. docs/devices.md lists the accesses that are left to the hardware.
"""

import re
from collections.abc import Iterable, Iterator

from mutkern.ptx.hopper import layout
from mutkern.ptx.syntax import IDENTIFIER, Function, Module, PtxError, element_bytes, split_instruction

# The arena is this many windows of addresses. A tensor's copy is mapped at the end of one.
WINDOWS, _WINDOW_BITS = 32, 38
WINDOW_BYTES = 2**_WINDOW_BITS
# A kernel that runs in place has a table instead of the arena. It has a row for each page of the GPU, modulo
# this many, with the first legal address there and the first illegal one.
TABLE_ROWS, TABLE_PAGE_BITS = 2**18, 21
SINK_BYTES = 256  # the widest access, which is a row of a wmma matrix
_ADDRESS_BITS = 57  # no host or GPU has more
_PAGE_BYTES, _LOCAL_WINDOW_BYTES = 4096, 2**24
# A GPU lets a thread go a little beyond its frame of local memory, so the checks must too.
_FRAME_GUARD_BYTES = 256

# The code that inserts the checks must set four of these. %mk_arena is the start of the arena, and %mk_limits
# the address of a table with the lowest legal address in each window, and then outside the arena. %mk_sink is
# where bad accesses are redirected, and %mk_last is the last byte of shared memory. It must also set
# %mk_base, which is the first.
REGISTERS = (
    ".reg .b64 %mk_arena, %mk_limits, %mk_sink, %mk_far, %mk_place, %mk_bits, %mk_span<8>;",
    ".reg .b32 %mk_first, %mk_last, %mk_frame, %mk_wanted, %mk_near, %mk_wrong, %mk_stride, %mk_extent;",
    ".reg .pred %mk_wild, %mk_unused, %mk_other;",
)

# Each of these sets %mk_wild unless the address in %mk_far is in legal global memory.
_OUTSIDE_ARENA = f"""\
sub.s64 %mk_place, %mk_far, %mk_arena;
shr.u64 %mk_place, %mk_place, {_WINDOW_BITS};
cvt.u32.u64 %mk_wrong, %mk_place;
min.u32 %mk_wrong, %mk_wrong, {WINDOWS};
mad.wide.u32 %mk_place, %mk_wrong, 8, %mk_limits;
ld.global.u64 %mk_place, [%mk_place];
setp.lt.u64 %mk_wild, %mk_far, %mk_place;""".splitlines()
_OUTSIDE_TABLE = f"""\
shr.u64 %mk_place, %mk_far, {TABLE_PAGE_BITS};
cvt.u32.u64 %mk_wrong, %mk_place;
and.b32 %mk_wrong, %mk_wrong, {TABLE_ROWS - 1};
mad.wide.u32 %mk_place, %mk_wrong, 16, %mk_arena;
ld.global.v2.u64 {{%mk_place, %mk_bits}}, [%mk_place];
setp.lt.u64 %mk_wild, %mk_far, %mk_place;
setp.ge.or.u64 %mk_wild, %mk_far, %mk_bits, %mk_wild;""".splitlines()
# It clears %mk_wild if the generic address in %mk_far is in the shared memory of a block of the cluster.
_UNLESS_IN_CLUSTER = f"""\
cvt.u64.u32 %mk_place, %mk_base;
add.s64 %mk_place, %mk_place, %mk_far;
sub.s64 %mk_place, %mk_place, %mk_span2;
mul.wide.u32 %mk_bits, %mk_ranks, {2**layout.RANK_SHIFT};
setp.ge.u64 %mk_other, %mk_place, %mk_bits;
and.b64 %mk_place, %mk_place, {layout.OFFSET_MASK};
setp.gt.or.u64 %mk_other, %mk_place, %mk_span3, %mk_other;
and.pred %mk_wild, %mk_wild, %mk_other;""".splitlines()

_ADDRESS = re.compile(r"\[\s*([\w$%]+)\s*(?:\+\s*(-?\w+)\s*)?\]")
_SHARED = {"shared", "shared::cta"}
_UNCHECKED = {"shared::cluster", "const", "param", "param::entry", "param::func", "async", "bulk"}
_OTHER_MEMORY = re.compile(r"\b(malloc|alloca)\b|%envreg")
_OTHER_SPACES = re.compile(r"\bcvta\.(const|param)\b|\bmapa\b")  # a guarded kernel's checks know these


def uses_other_memory(ptx: str) -> bool:
    """Whether a kernel gets addresses from elsewhere than its arguments and its variables."""
    return bool(_OTHER_MEMORY.search(ptx) or (_OTHER_SPACES.search(ptx) and not layout.is_guarded(ptx)))


class AddressChecks:
    """Generates the address checks for the instructions of one function.

    With `in_place`, the kernel uses its caller's own memory, and %mk_arena is the address of the table. With
    `only_shared`, all global addresses pass. That is for Hopper's guards, whose own state must stay intact.
    """

    def __init__(
        self, module: Module, function: Function, in_place: bool = False, only_shared: bool = False
    ) -> None:
        self._is_guarded, self._only_shared = layout.is_guarded(text := module.text), only_shared
        self._may_have_rank = not re.match(r"sm_[5-8]\d\b", module.target)
        self._maps_blocks = self._is_guarded and "mapa." in text
        text = text if in_place or self._is_guarded else ""
        self._in_place, self._has_grid_barrier = in_place, "%envreg" in text
        self._other_spaces = sorted(set(re.findall(r"\bcvta\.(const|param)\b", text)))
        declared = function.variables(".shared", ".local", ".global")
        self._symbols = {variable.name for variable in (*module.variables, *declared)}
        declarations = (line for line in function.body or () if re.match(r"\.reg\s*\.pred\b", line))
        self._predicates = {name for line in declarations for name in IDENTIFIER.findall(line)}
        self._globals = [variable for variable in module.variables if variable.space == "global"]
        # A compiler declares one frame for all local arrays, first. A device function also uses its callers'.
        frames = function.variables(".local")
        is_known = function.is_entry and len(frames) == 1 and (function.body or "")[0].startswith(".local")
        self._frame = frames[0] if is_known else None
        self._frame_bytes = frames[0].size + 2 * _FRAME_GUARD_BYTES if is_known else 0

    def prologue(self) -> Iterator[str]:
        """Finds the legal spans outside the arena: the module's variables, shared memory and local memory.

        Each has two registers, for its start and for the offset of its last byte.
        """
        yield from ("mov.u64 %mk_span0, -1;", "mov.u64 %mk_span1, 0;")
        for variable in self._globals:
            yield f"mov.u64 %mk_far, {variable.name};"
            yield "min.u64 %mk_span0, %mk_span0, %mk_far;"
            yield f"add.u64 %mk_far, %mk_far, {variable.size - 1};"
            yield "max.u64 %mk_span1, %mk_span1, %mk_far;"
        yield from f"""\
and.b64 %mk_span0, %mk_span0, {-_PAGE_BYTES};
or.b64 %mk_span1, %mk_span1, {_PAGE_BYTES - 1};
sub.u64 %mk_span1, %mk_span1, %mk_span0;
add.u32 %mk_first, %mk_base, {layout.END * self._is_guarded};
cvt.u64.u32 %mk_far, %mk_first;
cvta.shared.u64 %mk_span2, %mk_far;
sub.u32 %mk_wanted, %mk_last, %mk_first;
cvt.u64.u32 %mk_span3, %mk_wanted;
mov.u64 %mk_far, 0;
cvta.local.u64 %mk_span4, %mk_far;
mov.u64 %mk_span5, {_LOCAL_WINDOW_BYTES - 1};""".splitlines()
        if self._has_grid_barrier:  # the driver keeps that of a cooperative launch in memory of its own
            yield from ("mov.u32 %mk_wanted, %envreg2;", "mov.u32 %mk_near, %envreg1;")
            yield "mov.b64 %mk_span6, {%mk_wanted, %mk_near};"
            yield "setp.ne.u64 %mk_wild, %mk_span6, 0;"
            yield "selp.b64 %mk_span6, %mk_span6, %mk_sink, %mk_wild;"
            yield "mov.u64 %mk_span7, 7;"

    def with_check(self, statement: str) -> list[str]:
        """Returns the instruction, preceded by any check that it needs."""
        guard, opcode, operands = split_instruction(statement)
        name, *modifiers = opcode.split(".")
        references, is_shared = list(_ADDRESS.finditer(operands)), not _SHARED.isdisjoint(modifiers)
        record_error = f"{'@' + guard if guard else ''} or.b32 %mk_bad_access, %mk_bad_access, %mk_wrong;"
        clear_if_unused, is_generic = "@%mk_unused mov.u32 %mk_wrong, 0;", "global" not in modifiers
        if self._frame and name == "mov" and operands.rpartition(",")[2].strip() == self._frame.name:
            register = operands.partition(",")[0]
            return [statement, f"add.u{modifiers[0][1:]} {register}, {register}, {_FRAME_GUARD_BYTES};"]
        if name == "cp" and modifiers[1:2] in (["ca"], ["cg"]) and len(references) == 2:
            count, *rest = (word.strip() for word in operands[references[1].end() :].split(",")[1:])
            rest = rest[: len(rest) - ("L2::cache_hint" in modifiers)]
            unread = [self._reads_nothing(rest[0]), clear_if_unused] if rest else []
            size = int(count, 0)
            target, source = self._shared(references[0], size), self._global(references[1], size, False)
            checks = [*target, record_error, *source, *unread, record_error]
            registers = ["%mk_near", "%mk_far"]
        elif self._is_guarded and "shared::cluster" in modifiers and name in ("ld", "st", "atom", "red"):
            size = element_bytes(opcode) * _count(modifiers, "v")
            checks, registers = [*self._in_cluster(references[0], size), record_error], ["%mk_near"]
        elif len(references) != 1 or not _UNCHECKED.isdisjoint(modifiers):
            return [statement]
        elif name in ("ldmatrix", "stmatrix") and is_shared and "m8n8" in modifiers:
            rows = 8 * _count(modifiers, "x")  # a lane gives the address of each
            idle = ["mov.u32 %mk_wanted, %laneid;", f"setp.ge.u32 %mk_unused, %mk_wanted, {rows};"]
            checks = [*self._shared(references[0], 16), *idle, clear_if_unused, record_error]
            registers = ["%mk_near"]
        elif name == "wmma" and (item := element_bytes(opcode)) and operands[-1] not in "]}":
            head, _, stride = statement[:-1].rpartition(",")
            checks = [*self._matrix(references[0], modifiers, item, stride, is_shared), record_error]
            statement, registers = f"{head}, %mk_stride;", ["%mk_near" if is_shared else "%mk_far"]
        elif name in ("ld", "ldu", "st", "atom", "red") and (item := element_bytes(opcode)):
            size = item * _count(modifiers, "v")
            if is_shared:
                checks, registers = [*self._shared(references[0], size), record_error], ["%mk_near"]
            elif references[0][1] in self._symbols or ("local" in modifiers and not self._frame):
                return [statement]  # for a symbol, mov would not give a generic address
            elif "local" in modifiers:
                checks, registers = [*self._local(references[0], size), record_error], ["%mk_near"]
            else:
                checks = [*self._global(references[0], size, is_generic), record_error]
                registers = ["%mk_far"]
        else:
            return [statement]
        return [*checks, _ADDRESS.sub(lambda _: f"[{registers.pop(0)}]", statement)]

    def shared_range(
        self, address: str, alignment: int, size: str, may_be_remote: bool, is_generic: bool = False
    ) -> str:
        """PTX that puts a shared address in %mk_wanted, and sets %mk_wild unless `size` bytes fit there.

        It is for a guarded kernel. `size` may be a register.
        """
        reference = _reference(address)
        lines = [*self._short_address(reference), "mov.pred %mk_wild, 0;"]
        if is_generic:
            base, offset = reference.groups("0")
            space = "shared::cluster" if may_be_remote else "shared"
            lines = [f"add.s64 %mk_far, {base}, {offset};", f"isspacep.{space} %mk_wild, %mk_far;"]
            lines += ["not.pred %mk_wild, %mk_wild;", "cvt.u32.u64 %mk_wanted, %mk_far;"]
        if may_be_remote:
            lines.append(f"shr.u32 %mk_near, %mk_wanted, {layout.RANK_SHIFT};")
            lines.append("setp.ge.or.u32 %mk_wild, %mk_near, %mk_ranks, %mk_wild;")
            lines.append(f"and.b32 %mk_near, %mk_wanted, {layout.OFFSET_MASK};")
        else:
            lines.append("sub.u32 %mk_near, %mk_wanted, %mk_base;")
        return (
            "\n".join(lines)
            + f"""
sub.u32 %mk_extent, %mk_last, %mk_base;
setp.lt.or.u32 %mk_wild, %mk_near, {layout.END}, %mk_wild;
setp.gt.or.u32 %mk_wild, %mk_near, %mk_extent, %mk_wild;
sub.u32 %mk_extent, %mk_extent, %mk_near;
add.u32 %mk_extent, %mk_extent, 1;
setp.lt.or.u32 %mk_wild, %mk_extent, {size}, %mk_wild;
and.b32 %mk_near, %mk_near, {alignment - 1};
setp.ne.or.u32 %mk_wild, %mk_near, 0, %mk_wild;"""
        )

    def global_place(self, address: str, alignment: int, is_generic: bool) -> str:
        """PTX that puts a global or generic address in %mk_far, and sets %mk_wild unless it is legal."""
        return "\n".join(self._global(_reference(address), alignment, is_generic))

    def with_guard_bands(self, declaration: str) -> list[str]:
        """Returns the declaration. That of the frame is made larger, and is followed by PTX that finds it."""
        if not (frame := self._frame) or not declaration.startswith(".local"):
            return [declaration]
        return [
            f".local .align {max(frame.align, 16)} .b8 {frame.name}[{self._frame_bytes}];",
            f"mov.u64 %mk_span4, {frame.name};",
            "cvt.u32.u64 %mk_frame, %mk_span4;",
            "cvta.local.u64 %mk_span4, %mk_span4;",
            f"mov.u64 %mk_span5, {self._frame_bytes - 1};",
        ]

    def _short_address(self, reference: re.Match[str]) -> Iterable[str]:
        base, offset = reference.groups("0")
        # A register may have 64 bits, and only cvt can truncate it.
        read = "mov.u32" if base in self._symbols or base[0].isdigit() else "cvt.u32.u32"
        return f"{read} %mk_wanted, {base};", f"add.s32 %mk_wanted, %mk_wanted, {offset};"

    def _shared(self, reference: re.Match[str], size: int) -> Iterable[str]:
        """PTX that puts the nearest legal address in %mk_near, and sets %mk_wrong if it differs."""
        return (
            *self._short_address(reference),
            "min.u32 %mk_near, %mk_wanted, %mk_last;",
            *["max.u32 %mk_near, %mk_near, %mk_base;"] * self._may_have_rank,
            f"and.b32 %mk_near, %mk_near, {-size};",
            "xor.b32 %mk_wrong, %mk_near, %mk_wanted;",
            *["max.u32 %mk_near, %mk_near, %mk_first;"] * self._is_guarded,  # a GPU would allow it
        )

    def _in_cluster(self, reference: re.Match[str], size: int) -> Iterable[str]:
        """The same for the shared memory of any block in the cluster."""
        return (
            *self.shared_range(reference[0], size, str(size), True).splitlines(),
            "selp.b32 %mk_near, %mk_first, %mk_wanted, %mk_wild;",
            "selp.b32 %mk_wrong, 1, 0, %mk_wild;",
        )

    def _local(self, reference: re.Match[str], size: int) -> Iterable[str]:
        """The same for local memory."""
        return (
            *self._short_address(reference),
            "sub.s32 %mk_near, %mk_wanted, %mk_frame;",
            f"min.u32 %mk_near, %mk_near, {self._frame_bytes - size};",
            f"and.b32 %mk_near, %mk_near, {-size};",
            "add.s32 %mk_near, %mk_near, %mk_frame;",
            "xor.b32 %mk_wrong, %mk_near, %mk_wanted;",
        )

    def _global(
        self, reference: re.Match[str], size: int, is_generic: bool, beyond: str = ""
    ) -> Iterator[str]:
        """PTX that puts a global or generic address in %mk_far. `beyond` is a register to add to it.

        For a bad address it puts the sink's address there instead, and sets %mk_wrong.
        """
        base, offset = reference.groups("0")
        yield from (f"mov.u64 %mk_far, {base};", f"add.s64 %mk_far, %mk_far, {offset};")
        if beyond:
            yield f"mad.wide.s32 %mk_far, {beyond}, 1, %mk_far;"
        if self._only_shared:
            yield from ("mov.pred %mk_wild, 0;", "mov.u32 %mk_wrong, 0;")
            return
        yield from _OUTSIDE_TABLE if self._in_place else _OUTSIDE_ARENA
        if self._maps_blocks and is_generic:
            yield from _UNLESS_IN_CLUSTER
        for space in self._other_spaces * is_generic:
            yield f"isspacep.{space} %mk_other, %mk_far;"
            yield "@%mk_other mov.pred %mk_wild, 0;"
        for span in (*[0] * bool(self._globals), *(2, 4) * is_generic, *[6] * self._has_grid_barrier):
            yield f"sub.s64 %mk_place, %mk_far, %mk_span{span};"
            yield f"setp.gt.and.u64 %mk_wild, %mk_place, %mk_span{span + 1}, %mk_wild;"
        yield f"and.b64 %mk_bits, %mk_far, {size - 1 - 2**_ADDRESS_BITS};"
        yield "setp.ne.or.u64 %mk_wild, %mk_bits, 0, %mk_wild;"
        yield "selp.b64 %mk_far, %mk_sink, %mk_far, %mk_wild;"
        yield "selp.b32 %mk_wrong, 1, 0, %mk_wild;"

    def _matrix(
        self, reference: re.Match[str], modifiers: list[str], item: int, stride: str, is_shared: bool
    ) -> Iterator[str]:
        """Checks the first and last element of a wmma matrix. A bad one gets a stride of 0 in %mk_stride."""
        shape = next(word for word in modifiers if re.fullmatch(r"m\d+n\d+k\d+", word))
        m, n, k = map(int, re.findall(r"\d+", shape))
        rows, columns = {"a": (m, k), "b": (k, n)}.get(modifiers[1], (m, n))
        lines, width = (rows, columns) if "row" in modifiers else (columns, rows)
        yield f"mov.u32 %mk_stride, {stride};"
        yield f"mad.lo.s32 %mk_extent, %mk_stride, {(lines - 1) * item}, {(width - 1) * item};"
        if is_shared:
            yield from self._shared(reference, item)
            yield "add.s32 %mk_extent, %mk_extent, %mk_wanted;"
            yield "setp.gt.u32 %mk_unused, %mk_extent, %mk_last;"
        else:
            yield from self._global(reference, item, "global" not in modifiers, "%mk_extent")
            yield "mov.pred %mk_unused, %mk_wild;"
            yield from self._global(reference, item, "global" not in modifiers)
        yield "setp.ne.or.u32 %mk_wild, %mk_wrong, 0, %mk_unused;"
        yield "selp.b32 %mk_wrong, 1, 0, %mk_wild;"
        harmless = "mov.u32 %mk_near, %mk_first" if is_shared else "mov.u64 %mk_far, %mk_sink"
        yield "selp.b32 %mk_stride, 0, %mk_stride, %mk_wild;"
        yield f"@%mk_wild {harmless};"

    def _reads_nothing(self, operand: str) -> str:
        """PTX that sets %mk_unused if a cp.async reads nothing.

        The operand is the number of bytes to read, or a predicate that says to read none.
        """
        if {operand, operand.rstrip("0123456789")} & self._predicates:
            return f"mov.pred %mk_unused, {operand};"
        return f"setp.eq.u32 %mk_unused, {operand}, 0;"


def _reference(address: str) -> re.Match[str]:
    if (found := _ADDRESS.fullmatch(address)) is None:
        raise PtxError(f"cannot read the address {address}")
    return found


def _count(modifiers: list[str], letter: str) -> int:
    return next((int(word[1:]) for word in modifiers if word[:1] == letter and word[1:].isdigit()), 1)
