"""The interface through which the definition of an instruction reads its modifiers and operands."""

from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir

from mutkern.device.simulator.formats import FORMATS, Format
from mutkern.device.simulator.lanes import (
    F32,
    F64,
    PRED,
    U32,
    U64,
    WARP,
    Lanes,
    Type,
    broadcast,
    from_ballot,
    where,
)
from mutkern.device.simulator.layout import SLOT_BYTES
from mutkern.ptx.syntax import PtxError

# An operand's kind. A single value is "pred", "!pred", "reg32", "reg64", "int", "single", "double" or
# "sink", and takes a column of the row. A group is ("{", values...), ("|", a, b) or ("[", base, "int").
OperandKind: TypeAlias = "str | tuple[str, ...]"
Definition = Callable[["Instruction"], None]

INTEGER_TYPES = {f"{k}{n}": Type("s" if k == "s" else "u", n) for k in "bsu" for n in (8, 16, 32, 64)}
INTEGER_TYPES |= {"s4": Type("s", 4), "u4": Type("u", 4), "s2": Type("s", 2), "u2": Type("u", 2), "b1": PRED}
FLOAT_TYPES = (*FORMATS, "f16x2", "bf16x2", "e4m3x2", "e5m2x2")
_REGISTER_TYPES = {"reg32": U32, "reg64": U64}
_ALL_TYPES = {*INTEGER_TYPES, *FLOAT_TYPES, "pred"}

DEFINITIONS: dict[tuple[str, bool], Definition] = {}


def defines(*names: str, integer: bool = True, floating: bool = True) -> Callable[[Definition], Definition]:
    """Registers a definition, for integer types, for floating-point types, or for both."""

    def register(definition: Definition) -> Definition:
        for name in names:
            DEFINITIONS.update({(name, f): definition for f in (False, True) if (floating if f else integer)})
        return definition

    return register


class Instruction:
    """One form of an instruction, for which a definition emits LLVM code.

    The definition must take every modifier. One that is left over makes the instruction unsupported.
    """

    def __init__(self, opcode: str, operand_kinds: tuple[OperandKind, ...], function: Any) -> None:
        self.opcode = opcode
        self.name, *suffixes = opcode.split(".")
        self.types = [suffix for suffix in suffixes if suffix in _ALL_TYPES]
        self.modifiers = [suffix for suffix in suffixes if suffix not in _ALL_TYPES]
        self.is_logged = bool(self.take("logged"))  # see access_log
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.registers, self.row, mask, self.regions = function.args
        self.active = from_ballot(self.builder, mask)
        self.lane = Lanes(self.builder, U32, ir.Constant(U32.vector, list(range(WARP))))
        self._operands: list[list[tuple[str, int]]] = []
        for operand_kind in operand_kinds:
            first = sum(map(len, self._operands))
            parts = (operand_kind,) if isinstance(operand_kind, str) else operand_kind[1:]
            self._operands.append([(part, first + i) for i, part in enumerate(parts)])

    def emit(self) -> None:
        definition = DEFINITIONS.get((self.name, any(name in FLOAT_TYPES for name in self.types)))
        if definition is None:
            raise self.unsupported()
        definition(self)
        if self.modifiers:
            raise self.unsupported()
        self.finish()

    def finish(self) -> None:
        self.builder.ret(U32.element(0))

    def unsupported(self) -> PtxError:
        return PtxError(f"the simulator does not support the instruction {self.opcode}")

    def take(self, *choices: str) -> str | None:
        """Removes and returns the first modifier that is one of these."""
        taken = next((modifier for modifier in self.modifiers if modifier in choices), None)
        if taken is not None:
            self.modifiers.remove(taken)
        return taken

    def require(self, *choices: str) -> str:
        if (taken := self.take(*choices)) is None:
            raise self.unsupported()
        return taken

    def require_all(self, *modifiers: str) -> None:
        for modifier in modifiers:
            self.require(modifier)

    @property
    def format(self) -> Format:
        """The floating-point format of the opcode's first type. For a packed pair it is that of each half."""
        return FORMATS[self.types[0].removesuffix("x2")]

    def bits_type(self, position: int = 0) -> Type:
        """The type at this position in the opcode. A floating-point type gives an integer of its size."""
        if position >= len(self.types):
            raise self.unsupported()
        name = self.types[position]
        if name in FORMATS:
            return FORMATS[name].storage
        if name.endswith("x2"):
            return FORMATS[name[:-2]].storage.doubled
        return PRED if name == "pred" else INTEGER_TYPES[name]

    @property
    def operand_count(self) -> int:
        return len(self._operands)

    def part_count(self, operand: int) -> int:
        return len(self._operands[operand])

    def is_predicate(self, operand: int) -> bool:
        return self._operands[operand][0][0].endswith("pred")

    def read(self, operand: int, type: Type, part: int = 0) -> Lanes:
        """Reads the low bits of an operand, as an integer type or a predicate."""
        builder = self.builder
        operand_kind, field = self._field(operand, part)
        if operand_kind in ("pred", "!pred"):
            value = from_ballot(builder, builder.load(self._register(field, U32.element)))
            return ~value if operand_kind == "!pred" else value
        if operand_kind in ("reg32", "reg64"):
            return self._load(field, _REGISTER_TYPES[operand_kind]).to(type)
        value = broadcast(builder, U64, field)
        if type == PRED:
            return value.compare("!=", 0)
        if operand_kind == "double" and type.bits == 32:
            return value.view(F64).to(F32).view(type)
        if operand_kind == "single" and type.bits == 64:
            return value.to(U32).view(F32).to(F64).view(type)
        return value.to(type)

    def read_lane(self, operand: int, type: Type, part: int, lane: Any) -> Any:
        """Reads one lane of an integer operand. That is quicker than taking it out of a vector."""
        builder = self.builder
        operand_kind, value = self._field(operand, part)
        if operand_kind in _REGISTER_TYPES:
            value = builder.load(
                builder.gep(self._register(value, _REGISTER_TYPES[operand_kind].element), [lane])
            )
        return builder.trunc(builder.zext(value, U64.element), type.element)

    def on_stack(self, type: Any) -> Any:
        with self.builder.goto_entry_block():
            self.builder.position_at_start(self.builder.block)
            place = self.builder.alloca(type)
        place.align = 64
        return place

    def sources(self, type: Type) -> list[Lanes]:
        return [self.read(operand, type) for operand in range(1, self.operand_count)]

    def write(self, value: Lanes, part: int = 0, lanes: Lanes | None = None) -> None:
        """Sets the first operand in the active lanes. A signed value is extended to fill its register."""
        builder = self.builder
        operand_kind, field = self._field(0, part)
        mask = lanes or self.active
        if operand_kind == "pred":
            address = self._register(field, U32.element)
            kept = builder.and_(builder.load(address), (~mask).ballot())
            builder.store(builder.or_(kept, (value & mask).ballot()), address)
        elif operand_kind in ("reg32", "reg64"):
            self._store(field, value.to(_REGISTER_TYPES[operand_kind]), mask)
        elif operand_kind != "sink":
            raise self.unsupported()

    def write_internal(self, slot: int, value: Lanes, lanes: Lanes | None = None) -> None:
        """Sets one of the internal registers through which a handler passes data to the scheduler."""
        self._store(U64.element(slot * SLOT_BYTES), value, lanes or self.active)

    def read_internal(self, slot: int) -> Lanes:
        return self._load(U64.element(slot * SLOT_BYTES), U32)

    def fail_if(self, condition: Any, status: int) -> None:
        with self.builder.if_then(condition, likely=False):
            self.builder.ret(U32.element(status))

    def _field(self, operand: int, part: int) -> tuple[str, Any]:
        if operand >= self.operand_count or part >= self.part_count(operand):
            raise self.unsupported()
        operand_kind, column = self._operands[operand][part]
        return operand_kind, self.builder.load(self.builder.gep(self.row, [U32.element(column)]))

    def _load(self, offset: Any, type: Type) -> Lanes:
        return Lanes(self.builder, type, self.builder.load(self._register(offset, type.vector), align=64))

    def _store(self, offset: Any, value: Lanes, lanes: Lanes) -> None:
        builder, place = self.builder, self._register(offset, value.type.vector)
        # LLVM must not see that these are one address. Its masked store is slow to read back.
        same = builder.asm(ir.FunctionType(place.type, [place.type]), "", "=r,0", [place], side_effect=False)
        builder.store(where(lanes, value, value.wrap(builder.load(same, align=64))).value, place, align=64)

    def _register(self, offset: Any, type: Any) -> Any:
        return self.builder.bitcast(self.builder.gep(self.registers, [offset]), type.as_pointer())
