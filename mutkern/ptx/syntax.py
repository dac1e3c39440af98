"""Splits PTX into variables, functions and statements. Instructions stay text until a device needs more."""

import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass


class PtxError(Exception):
    """PTX that mutkern cannot read or run. It says nothing about the kernel being right or wrong."""


@contextlib.contextmanager
def as_ptx_errors() -> Iterator[None]:
    """Turns any error into a PtxError. Otherwise it would reach the checker and count as a detection."""
    try:
        yield
    except (PtxError, MemoryError):
        raise
    except Exception as error:
        raise PtxError(f"cannot interpret the PTX ({type(error).__name__}: {str(error)[:200]})") from None


IDENTIFIER = re.compile(r"(?<![\w.$%])[A-Za-z_$%][\w$]*")
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.S)
_DEBUG_INFO = re.compile(r"^\s*\.(?:loc|file)\s[^\n]*|\.section\s+\S+\s*\{[^}]*\}", re.M)
_HEADER = re.compile(r"\.version\s+(\d+)\.(\d+)\s+\.target\s+([^\n]+)\s+\.address_size\s+64")
_FUNCTION = re.compile(r"\.(entry|func)\s+(?:\([^)]*\)\s*)?([\w$]+)\s*(?:\(([^)]*)\))?")
_STATEMENT = re.compile(r"\s*([{}]|[\w$]+\s*:(?!:)|[^;]*;)")
_ITEM_HEAD = re.compile(r"\s*+((?:[^;{=]|=[^;]*+)*+)([;{])")
_VARIABLE = re.compile(r"([\w$]+)\s*((?:\[\s*\d*\s*\])*)\s*(?:=\s*(.*))?$", re.S)
_TYPE = re.compile(r"\.(?:[bsuf]|bf)(\d+)(x2)?\b")


@dataclass(frozen=True)
class Variable:
    """A kernel parameter, or a variable in shared, local, constant or global memory."""

    text: str
    name: str
    space: str
    item_size: int
    count: int  # 0 for `name[]`
    align: int
    initial: tuple[str, ...]

    @property
    def size(self) -> int:
        return self.item_size * self.count


@dataclass(frozen=True)
class Function:
    """A kernel, or a device function."""

    head: str
    name: str
    is_entry: bool
    parameters: tuple[Variable, ...]
    # Each is "{", "}", "label:", or a directive or instruction with its ";". None for a declaration.
    body: tuple[str, ...] | None

    def variables(self, *spaces: str) -> list[Variable]:
        """The variables that the body declares in these state spaces, such as ".shared"."""
        return [parse_variable(statement) for statement in self.body or () if statement.startswith(spaces)]

    @property
    def text(self) -> str:
        return f"{self.head};" if self.body is None else "\n".join((self.head, "{", *self.body, "}"))


@dataclass(frozen=True)
class Module:
    """A whole PTX file."""

    version: tuple[int, int]
    target: str
    variables: tuple[Variable, ...]
    functions: tuple[Function, ...]

    @property
    def entry(self) -> Function:
        entries = [function for function in self.functions if function.is_entry]
        if len(entries) != 1:
            raise PtxError(f"expected one kernel in the PTX, found {len(entries)}")
        return entries[0]

    @property
    def text(self) -> str:
        header = f".version {self.version[0]}.{self.version[1]}\n.target {self.target}\n.address_size 64"
        variables = (f"{variable.text};" for variable in self.variables)
        return "\n".join((header, *variables, *(function.text for function in self.functions), ""))


@as_ptx_errors()
def parse(text: str) -> Module:
    text = _DEBUG_INFO.sub("", _COMMENT.sub("", text))
    header = _HEADER.search(text)
    if header is None:
        raise PtxError("the PTX has no .version, .target and .address_size 64")
    variables, functions = [], []
    position = header.end()
    while item := _ITEM_HEAD.match(text, position):
        head, position = " ".join(item[1].split()), item.end()
        if signature := _FUNCTION.search(head):
            body = None
            if item[2] == "{":
                body, position = _parse_body(text, position)
            parameters = tuple(parse_variable(p) for p in (signature[3] or "").split(",") if p.strip())
            functions.append(Function(head, signature[2], signature[1] == "entry", parameters, body))
        elif not head.startswith(".pragma"):
            variables.append(parse_variable(head))
    if text[position:].strip():
        raise PtxError(f"cannot read the PTX from {text[position:].strip()[:60]!r}")
    return Module((int(header[1]), int(header[2])), header[3].strip(), tuple(variables), tuple(functions))


def _parse_body(text: str, position: int) -> tuple[tuple[str, ...], int]:
    statements: list[str] = []
    depth = 1
    while match := _STATEMENT.match(text, position):
        statement, position = " ".join(match[1].split()), match.end()
        depth += (statement == "{") - (statement == "}")
        if depth == 0:
            return tuple(statements), position
        if statement != ";":
            statements.append(statement)
    raise PtxError("a function in the PTX has no closing brace")


def parse_variable(text: str) -> Variable:
    text = text.strip().rstrip(";").strip()
    qualifiers = text.partition("=")[0]
    space = re.search(r"\.(param|shared|local|const|global)\b", qualifiers)
    item_size, named = element_bytes(qualifiers), _VARIABLE.search(text)
    if not (space and item_size and named):
        raise PtxError(f"cannot read the PTX declaration {text[:80]!r}")
    count = math.prod(int(extent or 0) for extent in re.findall(r"\[\s*(\d*)\s*\]", named[2]))
    # After .ptr, .align describes what is pointed to.
    align = re.search(r"\.align\s+(\d+)", qualifiers.partition(".ptr")[0])
    initial = tuple(value.strip(" {}") for value in named[3].split(",")) if named[3] else ()
    return Variable(
        text, named[1], space[1], item_size, count, int(align[1]) if align else item_size, initial
    )


def element_bytes(text: str) -> int:
    """The size of the first type that an opcode or a declaration names, or 0 if it names none."""
    element = _TYPE.search(text)
    return int(element[1]) // 8 * (2 if element[2] else 1) if element else 0


def label_of(statement: str) -> str:
    """The name of the label if the statement is one, and otherwise an empty string."""
    return statement[:-1].strip() if statement[-1] == ":" else ""


def is_instruction(statement: str) -> bool:
    return statement[-1] == ";" and statement[0] != "."


def split_instruction(statement: str) -> tuple[str, str, str]:
    """`@!%p1 add.s32 %r1, %r2, 1;` gives ("!%p1", "add.s32", "%r1, %r2, 1")."""
    guard, rest = "", statement[:-1]
    if rest[0] == "@":
        guard, _, rest = rest[1:].partition(" ")
    opcode, _, operands = rest.partition(" ")
    return guard, opcode, operands.strip()


def has_atomics(ptx: str) -> bool:
    """Tells whether the code has an atomic operation that returns the old value."""
    return bool(re.search(r"\batom\.", ptx))
