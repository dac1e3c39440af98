"""Turns a kernel into the table that the scheduler walks."""

from __future__ import annotations

import functools
import re
import zlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mutkern.device.simulator import handlers, layout
from mutkern.device.simulator.instruction import DEFINITIONS, OperandKind
from mutkern.device.simulator.lowering import lower
from mutkern.device.simulator.symbols import Symbols, parse_number, place_symbols
from mutkern.ptx import syntax
from mutkern.ptx.inline import inline_calls
from mutkern.ptx.lines import Frames, frames_of
from mutkern.ptx.syntax import PtxError

_OPERAND = re.compile(r"\{[^}]*\}|[^,\s][^,]*")
_REGISTERS = re.compile(r"\.reg\s*\.(\w+)\s+(.*);")
_WORD_STORE = re.compile(r"st(\.volatile)?\.global\.[bsuf]32")
_POLL = re.compile(r"atom|.*\.(volatile|relaxed|acquire|cv)\b")
_NON_GLOBAL_SPACES = (".shared", ".param", ".local", ".const")
_TIMERS = ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo")
_BLOCK_BARRIERS = {
    f"{name}{scope}.sync{aligned}"
    for name in ("bar", "barrier")
    for scope in ("", ".cta")
    for aligned in ("", ".aligned")
}


@dataclass(frozen=True)
class Decoded:
    """A kernel in the form that the scheduler runs. `layout` names the columns of its table."""

    table: NDArray[np.int64]
    statements: list[str]  # the text of each row, for messages
    frames: list[Frames]  # the source of each row, if the PTX has line information
    register_bytes: int
    symbols: Symbols
    names_barriers: bool  # it has a barrier other than a plain `bar.sync 0`
    uses_reserved_shared: bool
    may_synchronise_grid: bool  # it reads the address of a cooperative grid's barrier
    max_block: tuple[int, ...] | None  # from `__launch_bounds__`. Only its product counts
    required_block: tuple[int, ...] | None

    @functools.cached_property
    def polls(self) -> bool:
        return bool((self.table[:, layout.KIND] == layout.POLL).any())


@functools.lru_cache(maxsize=128)
def decode(ptx: str) -> Decoded:
    with syntax.as_ptx_errors():
        return _Decoder(inline_calls(syntax.parse(ptx))).run()


@functools.lru_cache(maxsize=2**16)
def _split(statement: str) -> tuple[str, str, tuple[tuple[str, ...], ...]]:
    """Splits an instruction into guard, opcode and operands.

    Each operand is (value,) or a group as in `OperandKind`. The result is cached, because mutants share most
    lines.
    """
    guard, opcode, text = syntax.split_instruction(statement)
    operands = []
    for operand in _OPERAND.findall(text):
        operand = operand.replace(" ", "")
        if operand[0] == "{":
            operands.append(("{", *operand[1:-1].split(",")))
        elif operand[0] == "[":
            base, _, offset = operand[1:-1].partition("+")
            operands.append(("[", base, offset or "0"))
        else:
            operands.append(("|", *operand.split("|")) if "|" in operand else (operand,))
    return guard, opcode, tuple(operands)


def _relies_on_fences(body: tuple[str, ...]) -> bool:
    """Whether the blocks of a kernel may pass data to each other, ordered only by fences.

    That is so if it has global atomics, no release operation, and no loop that may poll for a store.
    """
    opcodes, labels = list[str](), dict[str, int]()
    for statement in body:
        if label := syntax.label_of(statement):
            labels[label] = len(opcodes)
        elif syntax.is_instruction(statement):
            _, opcode, target = syntax.split_instruction(statement)
            opcodes.append("" if ".shared" in opcode else opcode)
            loop = opcodes[labels[target] :] if opcode.startswith("bra") and target in labels else ()
            if any(o.startswith(("atom", "ld.volatile", "ld.relaxed", "ld.acquire")) for o in loop):
                return False
    return any(o.startswith("atom") for o in opcodes) and not any(
        "rel" in o.replace("relaxed", "") for o in opcodes
    )


class _Scope:
    """The registers and labels declared in one pair of braces. Inline assembly reuses such names."""

    def __init__(self, parent: _Scope | None) -> None:
        self.parent = parent
        self.operand_kinds: dict[str, str] = {}  # by register, or by prefix for a bank such as %r<12>
        self.values: dict[str, tuple[str, int]] = {}
        self.labels: dict[str, int] = {}

    def declare(self, statement: str) -> None:
        match = _REGISTERS.fullmatch(statement)
        if match is None or match[1].endswith("128"):
            raise PtxError(f"the simulator does not support the declaration {statement}")
        operand_kind = "pred" if match[1] == "pred" else "reg64" if match[1].endswith("64") else "reg32"
        for name in match[2].split(","):
            self.operand_kinds[name.strip().partition("<")[0]] = operand_kind

    def find_label(self, name: str) -> int:
        if name in self.labels:
            return self.labels[name]
        if self.parent is None:
            raise PtxError(f"the PTX has no label {name}")
        return self.parent.find_label(name)


class _Decoder:
    def __init__(self, module: syntax.Module) -> None:
        self.body = lower(module.entry.body or ())
        self.head = module.entry.head
        self.symbols = place_symbols(module)
        self.holds_stores = _relies_on_fences(self.body)
        self.scope = _Scope(None)
        for slot, name in enumerate(layout.SPECIAL_REGISTERS):
            self.scope.values[name] = ("reg32", slot * layout.SLOT_BYTES)
        self.scope.values |= {name: ("int", address) for name, address in self.symbols.addresses.items()}
        self.scope.values |= dict.fromkeys(_TIMERS, ("reg64", layout.TIME * layout.SLOT_BYTES))
        self.scope.values |= {"_": ("sink", 0), "WARP_SZ": ("int", 32)}
        self.register_bytes = layout.FIRST_FREE_SLOT * layout.SLOT_BYTES
        self.names_barriers = False
        self.rows: list[list[int]] = []
        self.statements: list[str] = []
        self.frames: list[Frames] = []
        self.current_frames: Frames = ()
        self.forms: dict[int, handlers.InstructionForm] = {}
        self.branches: list[tuple[int, _Scope, str]] = []

    def run(self) -> Decoded:
        for statement in (*self.body, "ret;"):
            if statement == "{":
                self.scope = _Scope(self.scope)
            elif statement == "}":
                self.scope = self.scope.parent or self.scope
            elif label := syntax.label_of(statement):
                self.scope.labels[label] = len(self.rows)
            elif statement.startswith(".reg"):
                self.scope.declare(statement)
            elif statement.startswith(".pragma"):
                self.current_frames = frames_of(statement) or self.current_frames
            elif not statement.startswith((".shared", ".local")):
                self._add_instruction(statement)
        for row, scope, label in self.branches:
            self.rows[row][layout.EXTRA] = scope.find_label(label)
        addresses = handlers.addresses(self.forms.values())
        for row, form in self.forms.items():
            self.rows[row][layout.HANDLER] = addresses[form]
        width = max(map(len, self.rows)) + 1
        table = np.array([row + [0] * (width - len(row)) for row in self.rows], np.int64)
        text = "".join(self.statements)
        return Decoded(
            table,
            self.statements,
            self.frames,
            self.register_bytes,
            self.symbols,
            self.names_barriers,
            uses_reserved_shared="%reserved_smem" in text,
            may_synchronise_grid="%envreg" in text,
            max_block=self._block(".maxntid"),
            required_block=self._block(".reqntid"),
        )

    def _block(self, directive: str) -> tuple[int, ...] | None:
        found = re.search(rf"{directive}\s+([\d,\s]+)", self.head)
        return (*map(int, found[1].split(",")), 1, 1)[:3] if found else None

    def _add_instruction(self, statement: str) -> None:
        guard, opcode, operands = _split(statement)
        is_plain = opcode in _BLOCK_BARRIERS and operands == (("0",),)
        if opcode.startswith(("bar.", "barrier.")) and opcode != "bar.warp.sync" and not is_plain:
            self.names_barriers = True
            self._add_row(statement, guard, opcode, operands)
            self._add_row(statement, guard, "wait", ())
            if ".red" in opcode:
                self._add_row(statement, guard, f"{opcode}.passed", operands[:1])
        else:
            self._add_row(statement, guard, "wait" if is_plain else opcode, operands)

    def _add_row(
        self, statement: str, guard: str, opcode: str, operands: tuple[tuple[str, ...], ...]
    ) -> None:
        name = opcode.partition(".")[0]
        kind, extra, fields = layout.PLAIN, 0, []
        if name == "bra":
            kind = layout.BRANCH
            self.branches.append((len(self.rows), self.scope, operands[0][0]))
        elif name in ("ret", "exit"):
            kind = layout.EXIT
        elif opcode == "wait":
            kind = layout.BARRIER
        elif opcode == "bar.warp.sync":
            kind, extra = layout.WARP_BARRIER, self._member_mask(operands[0][0])
        elif opcode == "cp.async.commit_group":
            kind = layout.ASYNC_COMMIT
        elif opcode in ("cp.async.wait_group", "cp.async.wait_all"):
            kind, extra = layout.ASYNC_WAIT, parse_number(operands[0][0])[1] if operands else -1
        elif (name, False) not in DEFINITIONS and (name, True) not in DEFINITIONS:
            raise PtxError(f"the simulator does not support the instruction {opcode}")
        else:
            if name in ("shfl", "vote", "redux", "match"):
                kind, extra = layout.WARP_EXCHANGE, self._member_mask(operands[-1][0])
            elif name in ("mma", "wmma", "ldmatrix", "movmatrix"):
                kind, extra = layout.WARP_EXCHANGE, self._register("all lanes")
            elif name in ("ld", "ldu", "atom") and not any(space in opcode for space in _NON_GLOBAL_SPACES):
                kind = layout.POLL if _POLL.match(opcode) else layout.GLOBAL_LOAD
                operand_kind, offset = self._value(operands[1][1])
                extra = offset if operand_kind == "reg64" else 0
            elif (
                name in ("ld", "atom") and ".shared" in opcode and _POLL.match(opcode)
            ) or "test_wait" in opcode:
                operand_kind, offset = self._value(operands[1][1])
                kind, extra = layout.SHARED_POLL, offset if operand_kind.startswith("reg") else 0
            elif self.holds_stores and _WORD_STORE.fullmatch(opcode):
                kind, opcode = layout.HELD_STORE, f"{opcode}.held"
            elif name in ("membar", "fence") and ".cta" not in opcode:
                kind = layout.FENCE
            elif name in ("mov", "cvt") and operands[1][0] in _TIMERS:
                kind = layout.READS_TIME
            elif opcode.startswith(("cp.async.ca", "cp.async.cg")):
                kind, extra = layout.ASYNC_COPY, parse_number(operands[2][0])[1]
                opcode += f".{extra}"
            operand_kinds: list[OperandKind] = []
            for operand in operands:
                values = [self._value(text) for text in operand[len(operand) > 1 :]]
                fields += [field for _, field in values]
                operand_kinds.append(
                    values[0][0] if len(operand) == 1 else (operand[0], *(s for s, _ in values))
                )
            self.forms[len(self.rows)] = (opcode, tuple(operand_kinds))
        shuffle = (0, layout.NO_REGISTER)
        if name == "shfl" and (source := self._value(operands[1][0]))[0] == "reg32":
            shuffle = (zlib.crc32(opcode.encode()), source[1])
        guard_offset = self._register(guard.lstrip("!")) if guard else layout.NO_REGISTER
        self.rows.append([kind, 0, guard_offset, -guard.startswith("!"), extra, *shuffle, *fields])
        self.statements.append(statement)
        self.frames.append(self.current_frames)

    def _member_mask(self, text: str) -> int:
        """The offset of a register that holds the mask. A constant is moved into a new register."""
        operand_kind, field = self._value(text)
        if operand_kind != "int":
            return self._register(text)
        if field % 2**32 == 2**32 - 1:
            return self._register("all lanes")
        name = f"mask{len(self.rows)}"
        self.scope.operand_kinds[name] = "reg32"
        self._add_instruction(f"mov.b32 {name}, {text};")
        return self._register(name)

    def _register(self, text: str) -> int:
        operand_kind, offset = self._value(text)
        if operand_kind not in ("pred", "reg32"):
            raise PtxError(f"expected a register in the PTX, found {text}")
        return offset

    def _value(self, text: str) -> tuple[str, int]:
        if (known := self.scope.values.get(text)) is not None:
            return known
        if text.startswith("!"):
            return "!pred", self._register(text[1:])
        scope: _Scope | None = self.scope
        while scope is not None:
            if text in scope.values:
                return scope.values[text]
            if operand_kind := scope.operand_kinds.get(text) or scope.operand_kinds.get(
                text.rstrip("0123456789")
            ):
                scope.values[text] = (operand_kind, self.register_bytes)
                self.register_bytes += layout.SLOT_BYTES * (2 if operand_kind == "reg64" else 1)
                return scope.values[text]
            scope = scope.parent
        operand_kind, bits = parse_number(text)
        return operand_kind, (bits + 2**63) % 2**64 - 2**63
