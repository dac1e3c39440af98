"""Finds the code that no mutant stands for, so that a rate is not taken to cover it."""

import ast
import collections
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from mutkern.corpus.program import Program
from mutkern.model import GapReason
from mutkern.mutate.cpp import CppSource
from mutkern.mutate.cuda import CudaSource
from mutkern.mutate.cuda_parts import may_edit
from mutkern.mutate.embedded import embedded_cuda, is_cuda
from mutkern.mutate.mutants import Mutant, higher_recursion_limit
from mutkern.mutate.python import PythonSource
from mutkern.mutate.tree import Node, line_at


@dataclass(frozen=True, order=True)
class Region:
    """Some lines of a file, and the function or macro that they belong to."""

    path: Path
    line: int
    last_line: int
    name: str
    reason: GapReason


def find_gaps(
    programs: Iterable[Program], mutants: Iterable[Mutant], host_code: bool = False
) -> list[Region]:
    """Lists the regions that cannot be parsed, and the functions and macros that no fault rule edits.

    `host_code` says that the mutants were made with that policy.
    """
    edited = collections.defaultdict[Path, set[int]](set)
    for mutant in mutants:
        if not mutant.benign and not mutant.cheat:
            edited[mutant.original.folder / mutant.file].add(mutant.line)
    files = {program.folder / file: text for program in programs for file, text in program.sources}
    with higher_recursion_limit():
        regions = {region for path, text in files.items() for region in _regions(path, text, host_code)}
    return sorted(
        region
        for region in regions
        if region.reason is GapReason.UNPARSED
        or edited[region.path].isdisjoint(range(region.line, region.last_line + 1))
    )


def _regions(path: Path, text: str, host_code: bool) -> Iterator[Region]:
    """Yields each region, with the reason that it would have for getting no mutant."""
    if path.suffix != ".py":
        yield from _cuda_regions(path, text, 0, host_code)
        return
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name != "__init__":
            first = min(part.lineno for part in (node, *node.decorator_list))
            yield Region(path, first, node.end_lineno or first, node.name, GapReason.NO_RULE)
    for string in embedded_cuda(PythonSource(text)) if is_cuda(text) else ():
        yield from _cuda_regions(path, string.code, string.before.count("\n"))


def _cuda_regions(path: Path, code: str, lines_before: int, host_code: bool = False) -> Iterator[Region]:
    source = CudaSource(code, hide_macros=True)
    cpp = CppSource(code) if host_code else None
    launchers = {function.end for function in cpp.launchers} if cpp else set()

    def region(start: int, end: int, name: str, reason: GapReason) -> Region:
        line = lines_before + line_at(code, start)
        return Region(path, line, line + code[start:end].rstrip().count("\n"), name, reason)

    def is_host(function: Node) -> bool:
        body = function.child("body") or function
        is_device = source.language_of(body) is not None and may_edit(source, body, host_code)
        return not is_device and function.end not in launchers

    functions = [node for node in source.root.walk() if node.kind == "function_definition"]
    for function in functions:
        reason = GapReason.HOST_CODE if is_host(function) else GapReason.NO_RULE
        yield region(function.start, function.end, source.function_of(function), reason)
    for start, end in source.unparsed:
        around = [function for function in functions if function.start <= start and end <= function.end]
        if cpp and around and around[-1].end in launchers and (start, end) not in cpp.unparsed:
            continue
        if not (around and is_host(around[-1])):
            yield region(start, end, source.function_of(around[-1]) if around else "", GapReason.UNPARSED)
    for node in source.root.walk():
        if node.kind == "preproc_function_def" and node.child("value") and (name := node.child("name")):
            yield region(node.start, node.end, name.token or "", GapReason.MACRO)
