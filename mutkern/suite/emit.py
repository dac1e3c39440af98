"""Writes a standalone checker: the problem's reference, a suite's inputs, and the code that runs them."""

import ast
import functools
import sys
import textwrap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mutkern.corpus.loader import LoadedProblem
from mutkern.corpus.patterns import PATTERNS
from mutkern.corpus.recipe import Recipe
from mutkern.corpus.values import between, integers, offsets
from mutkern.suite.codegen import LINE_WIDTH, case_source, signature_source
from mutkern.suite.source_extract import Extract, ProblemCode, bound_by, globals_used_by, joined

_TEMPLATE = Path(__file__).with_name("template.py")
# The generated code may call these functions as well as those of the template.
_SHARED = (*PATTERNS.values(), between, integers, offsets)
_TYPE_ALIASES = {"Shape", "Function", "ValueMap"}
_PLACEHOLDERS = {"reference", "signature", "CASES", "REFILLED", "UPDATES", "STRUCTURES"}


@dataclass(frozen=True)
class Input:
    """One input of a suite."""

    case: Recipe
    limits: Mapping[str, Sequence[float]]
    headroom: float  # the limits divided by the noise
    purpose: str
    catches: int  # the number of fitted faults that this input detects and no earlier one does


def emit_checker(
    loaded: LoadedProblem, inputs: Sequence[Input], refilled: int, note: str, schedules: bool
) -> str:
    """Returns the text of a checker. `refilled` is the index of the input that it runs repeatedly."""
    problem = loaded.problem
    rows = ((_wrapped(i.purpose, "    # "), case_source(problem, i.case, i.limits)) for i in inputs)
    cases = "".join(f"{comment}\n{source},\n" for comment, source in rows)
    table = f"CASES = [\n{cases}]\nREFILLED = {refilled}  # the case that is run again with new values"
    code = _assemble(loaded, table, {"check", "test_kernel", *["check_schedules"] * schedules})
    if schedules:
        last = "    check_case(kernel, CASES[REFILLED], [1, 0] * 4, device)\n"
        code = code.replace(last, f"{last}    check_schedules(kernel, device)\n")
    call = f"kernel({', '.join([*problem.inputs, *problem.arguments])}) -> {', '.join(problem.outputs)}"
    return (
        f'"""Checks a kernel for {problem.name} against a float64 reference.\n\n{_wrapped(call, "    ")}\n\n'
        "Call `check(kernel)`, or run `KERNEL=package.module:function pytest checker.py`.\n"
        f'{_wrapped(note, "")}\n"""\n\n{code}\n'
    )


def emit_harness(loaded: LoadedProblem) -> str:
    """Returns a checker with every helper and no inputs, which runs a candidate as the real one would."""
    return _assemble(loaded, "", _helper_names())


def _assemble(loaded: LoadedProblem, table: str, entry_points: Collection[str]) -> str:
    copied = ProblemCode(loaded.folder, _helper_names() - {"reference"})
    assert loaded.problem.reference is not None
    reference = copied.expression(loaded.problem.reference, "the reference")
    signature = signature_source(loaded.problem, copied)
    helpers = _helpers({*entry_points, *globals_used_by(*ast.parse(f"{signature}\n{table}").body)})

    def defining(names: set[str]) -> str:
        return joined(d for d in helpers.definitions.values() if bound_by(d.statement) & names)

    # The inputs are what a reader looks for, so they come before the code that runs them.
    parts = [
        defining(_TYPE_ALIASES),
        copied.text(),
        "" if reference == "reference" else f"reference = {reference}",
        signature,
        defining({"Case"}),
        table,
        defining(helpers.names - _TYPE_ALIASES - {"Case"} - _PLACEHOLDERS),
    ]
    return f"{_import_lines(copied.imports | helpers.imports)}\n\n" + "\n\n\n".join(filter(None, parts))


def _helpers(names: Collection[str]) -> Extract:
    """Copies these definitions from mutkern's own source."""
    helpers = Extract(_TEMPLATE.parents[1])
    for function in _SHARED:
        if function.__name__ in names:
            helpers.add(Path(function.__code__.co_filename), [function.__name__])
    helpers.add(_TEMPLATE, names)
    return helpers


@functools.cache
def _helper_names() -> set[str]:
    """Returns every name that mutkern may define in a checker."""
    helpers = _helpers(bound_by(ast.parse(_TEMPLATE.read_text("utf-8"))) | {f.__name__ for f in _SHARED})
    return helpers.names | {name for module, name in helpers.imports if module}


def _import_lines(imports: set[tuple[str, str]]) -> str:
    """Returns the import statements in the usual order, with the standard library first."""
    groups: dict[bool, dict[str, None]] = {True: {}, False: {}}
    for module, name in sorted(imports):
        names = ", ".join(sorted(other for source, other in imports if source == module))
        line = f"from {module} import {names}" if module else f"import {name}"
        groups[line.split()[1].partition(".")[0] in sys.stdlib_module_names][line] = None
    return "\n\n".join("\n".join(group) for group in groups.values())


def _wrapped(text: str, prefix: str) -> str:
    return textwrap.fill(
        text, LINE_WIDTH, initial_indent=prefix, subsequent_indent=prefix, break_on_hyphens=False
    )
