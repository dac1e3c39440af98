"""Writes a checker that stands alone: the problem's reference, a suite's inputs, and the code to run them."""

from __future__ import annotations

import ast
import sys
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mutkern.corpus.loader import LoadedProblem
from mutkern.corpus.recipe import Recipe
from mutkern.suite.excerpt import Borrowed, Source, bound_by, import_lines, joined, names_in
from mutkern.suite.spelling import spell_case, spell_signature

_TEMPLATE = Source(Path(__file__).with_name("template.py").read_text("utf-8"))
_ITS_NAMES = {name for statement in _TEMPLATE.tree.body for name in bound_by(statement)}
_FILLED_IN = {"reference", "signature", "CASES", "REFILLED"}
_WIDTH = 110


@dataclass(frozen=True)
class Input:
    case: Recipe
    limits: Mapping[str, Sequence[float]]
    headroom: float
    purpose: str
    catches: int  # of the faults that it was fitted to, those that no earlier input does


def emit_checker(
    loaded: LoadedProblem, inputs: Sequence[Input], refilled: int, note: str, schedules: bool
) -> str:
    problem = loaded.problem
    cases = "".join(
        f"{_wrapped(i.purpose, '    # ')}\n{spell_case(problem, i.case, i.limits)},\n" for i in inputs
    )
    table = f"CASES = [\n{cases}]\nREFILLED = {refilled}  # the case that is run again with new values"
    imports, code = _assemble(loaded, table, {"check", "test_kernel", *["check_schedules"] * schedules})
    if schedules:
        last = "    check_case(kernel, CASES[REFILLED], [1, 0] * 4, device)\n"
        code = code.replace(last, f"{last}    check_schedules(kernel, device)\n")
    call = f"kernel({', '.join(problem.inputs)}) -> {', '.join(problem.outputs)}"
    head = (
        f'"""Checks a kernel for {problem.name} against a float64 reference.\n\n{_wrapped(call, "    ")}\n\n'
        "Call `check(kernel)`, or run `KERNEL=package.module:function pytest checker.py`.\n"
        f'{_wrapped(note, "")}\n"""'
    )
    return f"{head}\n\n{imports}\n\n{code}\n"


def emit_workbench(loaded: LoadedProblem) -> str:
    """The same code with every helper and no inputs, so that a candidate is tried just as it would be run."""
    return "\n\n".join(_assemble(loaded, "", _ITS_NAMES))


def _assemble(loaded: LoadedProblem, table: str, entry_points: set[str]) -> tuple[str, str]:
    imported = {n for s in _TEMPLATE.tree.body if isinstance(s, ast.Import) for n in bound_by(s)}
    borrowed = Borrowed(loaded.folder, _ITS_NAMES - imported - {"reference"})
    assert loaded.problem.reference is not None
    reference = borrowed.expression(loaded.problem.reference, "the reference")
    signature = spell_signature(loaded.problem, borrowed)
    imports, own = borrowed.code()
    own += "" if reference == "reference" else f"\n\n\nreference = {reference}"
    statements, wanted = _TEMPLATE.needed(entry_points | _globals_in(f"{signature}\n{table}"))
    statements = [statement for statement in statements if not bound_by(statement) & _FILLED_IN]
    imports |= import_lines(statements, wanted)
    body = [(s, _TEMPLATE.text_of(s)) for s in statements if not isinstance(s, ast.Import | ast.ImportFrom)]
    # The inputs are what a reader comes for, so they follow the class that they are made of.
    split = 1 + next(i for i, (statement, _) in enumerate(body) if "Case" in bound_by(statement))
    aliases = [item for item in body[:split] if isinstance(item[0], ast.Assign)]
    parts = [
        joined(aliases),
        own.strip(),
        signature,
        joined(body[len(aliases) : split]),
        table,
        joined(body[split:]),
    ]
    return _sorted_imports(imports), "\n\n\n".join(filter(None, parts))


def _globals_in(code: str) -> set[str]:
    return names_in(ast.parse(code)) - {"inputs", "outputs"}


def _sorted_imports(lines: set[str]) -> str:
    def is_standard(line: str) -> bool:
        return line.split()[1].partition(".")[0] in sys.stdlib_module_names

    ordered = sorted(lines, key=lambda line: (line.startswith("from"), line))
    groups = ([line for line in ordered if is_standard(line) == flag] for flag in (True, False))
    return "\n\n".join("\n".join(group) for group in groups)


def _wrapped(text: str, prefix: str) -> str:
    return textwrap.fill(
        text, _WIDTH, initial_indent=prefix, subsequent_indent=prefix, break_on_hyphens=False
    )
