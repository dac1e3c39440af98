"""Finds the optional arguments of a library's functions that no test passes."""

import ast
import collections
import re
from collections.abc import Iterable, Iterator, Sequence

from mutkern.checkers.process.events import ArgumentSeen
from mutkern.corpus.program import Program
from mutkern.mutate.mutants import Mutant
from mutkern.report.schema import UnpassedArgument


def unpassed_arguments(program: Program, seen: Iterable[ArgumentSeen]) -> list[UnpassedArgument]:
    """The arguments that had their default in every call. Functions that are never called are left out."""
    values = collections.defaultdict(set)
    for argument in seen:
        values[argument.file, argument.line, argument.name].add(argument.constant)
    found = []
    for file, text in program.sources:
        nodes = ast.walk(ast.parse(text)) if file.endswith(".py") else ()
        for function in (node for node in nodes if isinstance(node, ast.FunctionDef)):
            first = min([function.lineno, *(decorator.lineno for decorator in function.decorator_list)])
            names = (name for name, default in _defaults(function) if values[file, first, name] == {default})
            found += [
                UnpassedArgument(file=file, line=function.lineno, function=function.name, name=name)
                for name in names
            ]
    return found


def _defaults(function: ast.FunctionDef) -> Iterator[tuple[str, str]]:
    arguments = function.args
    positional = zip([*arguments.posonlyargs, *arguments.args][::-1], arguments.defaults[::-1], strict=False)
    for argument, default in [
        *[*positional][::-1],
        *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True),
    ]:
        if isinstance(default, ast.Constant):
            yield argument.arg, repr(default.value)


def dropped_by(mutant: Mutant, unpassed: Sequence[UnpassedArgument]) -> UnpassedArgument | None:
    """The argument whose use the mutant removes from the function that it edits, if it is among these."""
    text, (start, end, replacement) = dict(mutant.original.sources)[mutant.file], mutant.edit
    function = mutant.function.rpartition(".")[2]
    for argument in (a for a in unpassed if (a.file, a.function) == (mutant.file, function)):
        uses = re.compile(rf"\b{argument.name}\b").findall
        if len(uses(replacement)) < len(uses(text[start:end])):
            return argument
    return None
