"""Cuts definitions out of Python source, together with those that they use."""

from __future__ import annotations

import ast
import io
import linecache
import math
import tokenize
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from types import FunctionType
from typing import Any

from mutkern.corpus.loader import PROBLEM_FILE
from mutkern.errors import MutkernError
from mutkern.files import read_text


class Source:
    def __init__(self, text: str) -> None:
        self.text, self._lines, self.tree = text, text.splitlines(), ast.parse(text)

    def needed(self, names: Iterable[str]) -> tuple[list[ast.stmt], set[str]]:
        """The top-level statements that bind these names or any that those use, and all such names."""
        wanted, size = set(names), -1
        while size != len(wanted):
            size = len(wanted)
            statements = [statement for statement in self.tree.body if bound_by(statement) & wanted]
            wanted.update(*(_used_by(statement) for statement in statements))
        return statements, wanted

    def text_of(self, statement: ast.stmt) -> str:
        """With its decorators, and the comment above it."""
        first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ()))) - 1
        while first and self._lines[first - 1].startswith("#"):
            first -= 1
        return "\n".join(self._lines[first : statement.end_lineno])


def bound_by(statement: ast.AST) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.alias):
        return {statement.asname or statement.name.partition(".")[0]}
    if isinstance(statement, ast.Name | ast.Subscript | ast.Attribute) and isinstance(
        statement.ctx, ast.Store
    ):
        return names_in(statement if isinstance(statement, ast.Name) else statement.value)
    if isinstance(statement, ast.Lambda | ast.comprehension):
        return set()
    return set().union(*map(bound_by, ast.iter_child_nodes(statement)))


def names_in(node: ast.AST) -> set[str]:
    return {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}


def _used_by(statement: ast.stmt) -> set[str]:
    """The globals that it reads. A local that only shares a name with one must not drag that one in."""
    used, codes = set[str](), [compile(ast.Module([statement], []), "", "exec", dont_inherit=True)]
    for code in codes:
        used.update(code.co_names)
        codes += [constant for constant in code.co_consts if isinstance(constant, type(code))]
    return used & names_in(statement)


def import_lines(statements: Iterable[ast.stmt], wanted: Collection[str]) -> set[str]:
    lines = set()
    for statement in statements:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            start = f"from {statement.module} " if isinstance(statement, ast.ImportFrom) else ""
            names = [ast.unparse(alias) for alias in statement.names if bound_by(alias) & set(wanted)]
            lines.add(f"{start}import {', '.join(names)}")
    return lines


def joined(statements: Iterable[tuple[ast.stmt, str]]) -> str:
    """Spaced as a formatter would."""
    text, gap = "", ""
    for statement, own in statements:
        is_block = isinstance(statement, ast.FunctionDef | ast.ClassDef)
        text += ("\n\n\n" if is_block and text else gap) + own
        gap = "\n\n\n" if is_block else "\n"
    return text


class Borrowed:
    """The source of a problem's own functions. Its names give way to those that are `taken`."""

    def __init__(self, folder: Path, taken: Collection[str]) -> None:
        self._folder, self._taken = folder, taken
        self._wanted: dict[Path, set[str]] = {}

    def expression(self, function: Callable[..., Any], role: str) -> str:
        if isinstance(function, FunctionType) and (enclosed := _enclosed_numbers(function)) is not None:
            path, name = Path(function.__code__.co_filename), function.__name__
            if path.is_relative_to(self._folder):
                lambdas = _lambdas_at(_source(path), function) if name == "<lambda>" else []
                if len(lambdas) == 1 or function.__globals__.get(name) is function:
                    text = _rename(ast.unparse(lambdas[0]), enclosed) if lambdas else name
                    self._wanted.setdefault(path, set()).update(_used_by(ast.parse(text).body[0]))
                    return self._renamed(text, self._definitions()[1])
            elif function.__module__.partition(".")[0] == "torch":
                return f"{function.__module__}.{name}"
        raise MutkernError(
            f"{self._folder / PROBLEM_FILE}: to be copied into a checker, {role} must be a lambda, or a "
            "function defined at the top level of a file in this folder, and close over nothing but numbers"
        )

    def code(self) -> tuple[set[str], str]:
        """The import lines, and the rest."""
        imports, definitions = self._definitions()
        return imports, self._renamed(joined(definitions), definitions)

    def _definitions(self) -> tuple[set[str], list[tuple[ast.stmt, str]]]:
        imports, definitions = set[str](), dict[tuple[Path, int], tuple[ast.stmt, str]]()

        def take(path: Path, names: Iterable[str]) -> None:
            statements, wanted = (source := _source(path)).needed(names)
            for statement in statements:
                if module := _local_module(statement, path):
                    aliases = [alias for alias in statement.names if bound_by(alias) & wanted]  # type: ignore[attr-defined]
                    take(module, [alias.name for alias in aliases])
                    for line in (f"{alias.asname} = {alias.name}" for alias in aliases if alias.asname):
                        definitions[path, hash(line)] = ast.parse(line).body[0], line
                elif isinstance(statement, ast.Import | ast.ImportFrom):
                    imports.update(import_lines([statement], wanted))
                else:
                    definitions[path, statement.lineno] = statement, source.text_of(statement)

        for path, names in self._wanted.items():
            take(path, names)
        return imports, list(definitions.values())

    def _renamed(self, text: str, definitions: list[tuple[ast.stmt, str]]) -> str:
        clashes = {
            name for statement, _ in definitions for name in bound_by(statement) if name in self._taken
        }
        return _rename(text, {name: f"own_{name}" for name in clashes})


def _source(path: Path) -> Source:
    return Source("".join(linecache.getlines(str(path))) or read_text(path))


def _enclosed_numbers(function: FunctionType) -> dict[str, str] | None:
    """What a closure holds, as source. None if that is anything but numbers."""
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    if not all(type(value) in (int, float, bool) and math.isfinite(value) for value in values):
        return None
    texts = (repr(value) if value >= 0 else f"({value!r})" for value in values)
    return dict(zip(function.__code__.co_freevars, texts, strict=True))


def _local_module(statement: ast.stmt, importer: Path) -> Path | None:
    if not isinstance(statement, ast.ImportFrom):
        return None
    path = importer.parent.joinpath(*(statement.module or "_").split(".")).with_suffix(".py")
    return path if path.is_file() else None


def _lambdas_at(source: Source, function: FunctionType) -> list[ast.Lambda]:
    code = function.__code__
    places = {(line, column) for line, _, column, end in code.co_positions() if end}
    nodes = (node for node in ast.walk(source.tree) if isinstance(node, ast.Lambda))
    return [
        node
        for node in nodes
        if node.lineno == code.co_firstlineno and (node.body.lineno, node.body.col_offset) in places
    ]


def _rename(text: str, names: Mapping[str, str]) -> str:
    lines, previous = text.splitlines(keepends=True), ""
    places = []
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if token.type == tokenize.NAME and token.string in names and previous != ".":
            places.append(token)
        previous = token.string
    for token in reversed(places):
        line = lines[token.start[0] - 1]
        lines[token.start[0] - 1] = line[: token.start[1]] + names[token.string] + line[token.end[1] :]
    return "".join(lines)
