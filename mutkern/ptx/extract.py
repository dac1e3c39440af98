"""Extracts one kernel from a PTX module, and computes fingerprints that identify equal code."""

import functools
import hashlib
import re
from collections.abc import Mapping
from dataclasses import replace

from mutkern.ptx.names import rename_in_function, rename_in_variable
from mutkern.ptx.syntax import Function, Module, PtxError, Variable, label_of

_REGISTER = re.compile(r"%[a-z]+\d+")


def extract(module: Module, entry: str) -> str:
    """Returns a module with only the kernel `entry` and what it refers to.

    Symbols and labels are renamed in order of appearance, so the text does not depend on what else was
    compiled in the same batch.
    """
    uses: dict[str, set[str]] = {}
    candidates = [f for f in module.functions if f.name == entry or not f.is_entry]  # no kernel calls another
    items: list[Variable | Function] = [*module.variables, *candidates]
    for item in items:
        uses.setdefault(item.name, set()).update(_symbols(item))
    if entry not in uses:
        raise PtxError(f"the PTX has no kernel {entry}")
    needed = reachable({entry}, uses)
    variables = tuple(variable for variable in module.variables if variable.name in needed)
    functions = tuple(function for function in candidates if function.name in needed)

    # A function without a body, such as vprintf, is found by its name.
    internal = {variable.name for variable in variables}
    for function in functions:
        if function.body is not None:
            declared = (*function.parameters, *function.variables(".shared", ".local"))
            internal |= {function.name, *(v.name for v in declared), *map(label_of, function.body)}
    names: dict[str, str] = {}

    def rename(name: str) -> str:
        return names.setdefault(name, f"$s{len(names)}") if name in internal else name

    variables = tuple(rename_in_variable(variable, rename) for variable in variables)
    functions = tuple(rename_in_function(function, rename) for function in functions)
    return replace(module, variables=variables, functions=functions).text


def reachable(start: set[str], uses: Mapping[str, set[str]]) -> set[str]:
    """The names in `start`, and all the names that they use, directly or indirectly."""
    found, pending = set[str](), set(start)
    while pending:
        found.add(name := pending.pop())
        pending |= uses.get(name, set()) - found
    return found


@functools.lru_cache(maxsize=256)
def _symbols(item: Variable | Function) -> frozenset[str]:
    """The symbols in a declaration. They are cached, because each kernel of a batch shares one module."""
    found: set[str] = set()

    def record(name: str) -> str:
        found.add(name)
        return name

    if isinstance(item, Variable):
        rename_in_variable(item, record)
    else:
        rename_in_function(item, record)
    return frozenset(found)


def fingerprint(text: str) -> str:
    """A hash of a result of `extract` that does not depend on how its registers are numbered."""
    numbers: dict[str, int] = {}

    def renumber(match: re.Match[str]) -> str:
        bank = match[0].rstrip("0123456789")
        if bank in ("%clock", "%pm", "%envreg"):  # special registers, whose digits are part of the name
            return match[0]
        return f"{bank}{numbers.setdefault(match[0], len(numbers))}"

    code = "\n".join(line for line in text.splitlines() if not (line.startswith(".reg") and "<" in line))
    return hashlib.sha256(_REGISTER.sub(renumber, code).encode()).hexdigest()
