"""Prepares a kernel for the race detector: it logs its accesses and where it synchronises."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from mutkern.device.simulator import races
from mutkern.device.simulator.lowering import lower
from mutkern.ptx import syntax
from mutkern.ptx.inline import inline_calls

GAP, _GAP_BYTES = "$gap", 256  # an unused shared array, in which the overrun of another one lands
_MAX_STATIC_SHARED_BYTES = 48 * 1024
_ACCESS = re.compile(r"(ldu?|st|atom|red|ldmatrix|mbarrier)\.|wmma\.(load|store)|cp\.async\.c[ag]")
_EVENTS = ("barrier", "partial_barrier", "warp_barrier", "fence", "commit", "wait", "label")
_KINDS = dict(zip(_EVENTS, races.EVENTS, strict=True))


def with_logging(ptx: str, logs_labels: bool) -> str:
    with syntax.as_ptx_errors():
        module = inline_calls(syntax.parse(ptx))
        body = module.entry.body or ()
        body = lower(body) if any("cp.async.mbarrier" in statement for statement in body) else body
        module = replace(module, functions=(replace(module.entry, body=tuple(_logged(body, logs_labels))),))
        return _with_gaps(module).text


def _logged(body: tuple[str, ...], logs_labels: bool) -> Iterator[str]:
    for statement in body:
        if not syntax.is_instruction(statement):
            yield from (
                (statement, "event.label;") if logs_labels and syntax.label_of(statement) else [statement]
            )
            continue
        guard, opcode, operands = syntax.split_instruction(statement)
        guard = guard and f"@{guard} "
        if opcode.startswith(("ldmatrix", "wmma")):  # the lanes meet before they access memory
            yield f"{guard}event.warp_barrier;"
        yield f"{guard}{opcode}.logged {operands};" if _ACCESS.match(opcode) else statement
        yield from (f"{guard}event.{event};" for event in _events_after(opcode, operands))


def _events_after(opcode: str, operands: str) -> list[str]:
    name = opcode.partition(".")[0]
    if opcode == "bar.warp.sync" or name in ("shfl", "vote", "redux", "match", "mma", "wmma", "ldmatrix"):
        return ["warp_barrier"]
    if name in ("bar", "barrier"):
        counts_threads = operands.count(",") > (2 if ".red" in opcode else 0)
        return ["partial_barrier" if counts_threads else "barrier"]
    if name in ("membar", "fence"):
        return ["fence"]
    return {
        "cp.async.commit_group": ["commit"],
        "cp.async.wait_group": [f"wait {operands}"],
        "cp.async.wait_all": ["commit", "wait 0"],
    }.get(opcode, [])


def _with_gaps(module: syntax.Module) -> syntax.Module:
    entry = module.entry
    arrays = [v for v in (*module.variables, *entry.variables(".shared")) if v.space == "shared" and v.count]
    names = {variable.name: variable.size for variable in arrays}
    if sum(names.values()) + _GAP_BYTES * len(names) > _MAX_STATIC_SHARED_BYTES:
        return module

    def gap(variable: syntax.Variable) -> list[syntax.Variable]:
        text = f".shared .b8 {GAP}{variable.name}[{_GAP_BYTES}]"
        return [syntax.parse_variable(text)] if variable.name in names else []

    body = list[str]()
    for statement in entry.body or ():
        gaps = gap(syntax.parse_variable(statement)) if statement.startswith(".shared") else []
        body += [statement, *(f"{variable.text};" for variable in gaps)]
    variables = tuple(v for variable in module.variables for v in (variable, *gap(variable)))
    return replace(module, variables=variables, functions=(replace(entry, body=tuple(body)),))


def describe_rows(statements: list[str]) -> tuple[NDArray[np.int64], int]:
    """The event, flags and operand of each row, and the size of a unit of memory that no access splits."""
    rows, unit = np.zeros((len(statements), races.ROW_COLUMNS), np.int64), 4
    for row, statement in zip(rows, statements, strict=True):
        _, opcode, operands = syntax.split_instruction(statement)
        name, *modifiers = opcode.split(".")
        if name == "event":
            row[races.EVENT], row[races.PENDING_GROUPS] = _KINDS[modifiers[0]], int(operands or "0", 0)
        elif "logged" in modifiers and not {"param", "local", "const"}.intersection(modifiers):
            row[races.FLAGS] = _flags(name, set(modifiers))
            unit = unit if name == "cp" else min(unit, syntax.element_bytes(opcode) or 1)
    return rows, unit


def _flags(name: str, modifiers: set[str]) -> int:
    is_atomic = name in ("atom", "red", "mbarrier")
    is_strong = is_atomic or bool(modifiers & {"volatile", "relaxed", "acquire", "release", "cv"})
    flags = {
        races.ATOMIC: is_atomic,
        races.STRONG: is_strong,
        races.ACQUIRES: is_strong and name not in ("st", "red"),
        races.RELEASES: name == "mbarrier" or bool(modifiers & {"release", "acq_rel"}),
        races.RETRIES: "cas" in modifiers,
        races.ASYNC: name == "cp",
    }
    return sum(flag for flag, is_set in flags.items() if is_set)
