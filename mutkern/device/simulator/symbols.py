"""Gives a kernel's parameters and variables their addresses."""

import re
import struct
from dataclasses import dataclass, field

from mutkern.device.base import round_up
from mutkern.device.simulator import layout
from mutkern.ptx.syntax import Module, PtxError, Variable

_MAX_BYTES = 2**26
# An initial value that is an address, or one byte of it: `x`, `generic(x)+8` or `0xFF00(generic(x))`.
_ADDRESS = re.compile(r"(?:(0x[0F]+)\()?(?:generic\()?([$A-Za-z_][$\w]*)\)?(?:\+(\d+))?\)?")


def parse_number(text: str) -> tuple[str, int]:
    """Parses a PTX literal into its operand kind ("int", "single" or "double") and its bits."""
    prefix = text[:2].lower()
    try:
        if prefix in ("0f", "0d"):
            return "single" if prefix == "0f" else "double", int(text[2:], 16)
        if "." in text:
            return "double", int.from_bytes(struct.pack("<d", float(text)), "little")
        return "int", int(text.removesuffix("U"), 0)
    except ValueError:
        raise PtxError(f"the simulator does not support the operand {text}") from None


@dataclass
class Symbols:
    """The addresses that the simulator gives to a kernel's variables."""

    addresses: dict[str, int] = field(default_factory=dict)
    parameters: list[slice] = field(default_factory=list)  # where each lies in the parameter block
    # Bytes in use. Global and constant variables share `module`, which also holds their first values.
    ends: dict[str, int] = field(
        default_factory=lambda: {"param": 0, "local": 0, "shared": layout.RESERVED_SHARED_BYTES}
    )
    module: bytearray = field(default_factory=bytearray)
    shared: list[tuple[str, int, int]] = field(default_factory=list)  # the name, start and end of each array
    static_shared_bytes: int = 0
    constant_bytes: int = 0

    def place(self, variable: Variable) -> None:
        used = self.ends.get(variable.space, len(self.module))
        if used + variable.align + variable.size > _MAX_BYTES:
            raise PtxError(
                f"the simulator does not support over {_MAX_BYTES:,} bytes of .{variable.space} variables"
            )
        self.constant_bytes += variable.size * (variable.space == "const")
        self.static_shared_bytes += variable.size * (variable.space == "shared")
        if variable.space in self.ends:
            start = round_up(used, variable.align)
            self.addresses[variable.name] = start
            self.ends[variable.space] = start + variable.size
            if variable.space == "param":
                self.parameters.append(slice(start, start + variable.size))
            elif variable.space == "shared":
                self.shared.append((variable.name, start, start + variable.size))
            return
        self.module += bytes(-len(self.module) % variable.align)
        self.addresses[variable.name] = (layout.MODULE << layout.REGION_BITS) + len(self.module)
        values = (self._initial_value(text) % (1 << 8 * variable.item_size) for text in variable.initial)
        data = b"".join(value.to_bytes(variable.item_size, "little") for value in values)
        self.module += data.ljust(variable.size, b"\0")

    def _initial_value(self, text: str) -> int:
        address = _ADDRESS.fullmatch(text)
        if address is None or address[2] not in self.addresses:
            return parse_number(text)[1]
        mask = int(address[1] or "-1", 16)
        return (self.addresses[address[2]] + int(address[3] or 0) & mask) // (mask & -mask)


def place_symbols(module: Module) -> Symbols:
    entry = module.entry
    variables = (*entry.parameters, *module.variables, *dict.fromkeys(entry.variables(".shared", ".local")))
    # Dynamic shared arrays have no size. They go last, strictest alignment first, so all start together.
    dynamic = sorted((variable for variable in variables if not variable.count), key=lambda v: -v.align)
    symbols = Symbols()
    for variable in (*(variable for variable in variables if variable.count), *dynamic):
        symbols.place(variable)
    return symbols
