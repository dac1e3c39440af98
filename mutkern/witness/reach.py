"""Finds the functions of a KernelBench solution that never run. Models often leave such code behind."""

import ast
import contextlib
import os
import re
import sys
import threading
from collections.abc import Collection, Iterator
from types import FrameType

from mutkern.corpus.program import Program
from mutkern.witness.fingerprints import is_jit

# These run a function's code without calling it.
_COMPILES_PYTHON = re.compile(r"\btorch\.compile\b|\bjit\.(script|trace)\b|\bnumba\b|\bcute\b|\btilelang\b")


@contextlib.contextmanager
def calls_in(program: Program) -> Iterator[set[int]]:
    """A context that collects the first line of each function of a solution that Python calls."""
    path, lines = os.path.normpath(program.folder / program.own_file), set[int]()

    def on_call(frame: FrameType, event: str, argument: object) -> None:
        if frame.f_code.co_filename == path:
            lines.add(frame.f_code.co_firstlineno)

    before = sys.gettrace(), threading.gettrace()
    if program.is_solution:
        sys.settrace(on_call)
        threading.settrace(on_call)
    try:
        yield lines
    finally:
        sys.settrace(before[0])
        threading.settrace(before[1])


def unreached_lines(program: Program, called: Collection[int], compiled: Collection[str]) -> list[int]:
    """The lines of the functions that were neither `called`, nor `compiled` into a launched kernel."""
    if not called:
        return []
    text, lines = dict(program.sources)[program.own_file], set[int]()
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.FunctionDef) and node.name not in compiled:
            first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            is_seen = any(map(is_jit, node.decorator_list)) or not _COMPILES_PYTHON.search(text)
            if is_seen and first not in called:
                lines.update(range(first, (node.end_lineno or first) + 1))
    return sorted(lines)
