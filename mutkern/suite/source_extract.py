"""Copies top-level definitions out of Python files, together with the definitions that they use."""

import ast
import functools
import io
import linecache
import math
import tokenize
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import torch

from mutkern.corpus.loader import PROBLEM_FILE
from mutkern.errors import MutkernError
from mutkern.files import read_text


class Definition(NamedTuple):
    """A top-level statement, and its text with any decorators and the comment above it."""

    statement: ast.stmt
    text: str


class Extract:
    """The import lines and definitions that have been copied so far.

    `from module import name` is followed if the module is part of `package`, and otherwise stays an
    import. Without a `package`, it is followed if the module is beside the file that imports it.
    """

    def __init__(self, package: Path | None = None) -> None:
        self._package = package
        self.imports: set[tuple[str, str]] = set()  # the module after `from`, or "", and what is imported
        self.definitions: dict[tuple[Path, int | str], Definition] = {}

    @property
    def names(self) -> set[str]:
        """The names that the copied definitions bind."""
        return {name for definition in self.definitions.values() for name in bound_by(definition.statement)}

    def add(self, path: Path, names: Iterable[str]) -> None:
        """Copies the statements of a file that bind these names, and those that they depend on."""
        text = _read(path)
        body, lines, wanted, size = _statements_in(text), text.splitlines(), set(names), -1
        while size != len(wanted):
            size = len(wanted)
            statements = [(statement, used) for statement, bound, used in body if bound & wanted]
            wanted.update(*(used() for _, used in statements))
        for statement, _ in statements:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                module = getattr(statement, "module", None) or ""
                self._add_import(path, module, [a for a in statement.names if bound_by(a) & wanted])
            else:
                self.definitions[path, statement.lineno] = Definition(statement, _text_of(statement, lines))

    def _add_import(self, path: Path, module: str, aliases: list[ast.alias]) -> None:
        file = (self._package or path).parent / f"{module.replace('.', '/')}.py"
        if not (file.is_file() and file.is_relative_to(self._package or path.parent)):
            self.imports.update((module, ast.unparse(alias)) for alias in aliases)
            return
        self.add(file, [alias.name for alias in aliases])
        for text in (f"{alias.asname} = {alias.name}" for alias in aliases if alias.asname):
            self.definitions[path, text] = Definition(ast.parse(text).body[0], text)


class ProblemCode(Extract):
    """The copied functions of a problem. A name that is among `reserved` gets the prefix `own_`."""

    def __init__(self, folder: Path, reserved: Collection[str]) -> None:
        super().__init__()
        self._folder, self._reserved = folder, reserved

    def expression(self, function: Callable[..., Any], role: str) -> str:
        """Copies a function, and returns an expression for it. `role` names the function in an error."""
        if getattr(torch, getattr(function, "__name__", ""), None) is function:
            return f"torch.{function.__name__}"
        if isinstance(function, FunctionType) and (enclosed := _enclosed_numbers(function)) is not None:
            path, name = Path(function.__code__.co_filename), function.__name__
            if path.is_relative_to(self._folder):
                lambdas = _lambdas_at(path, function) if name == "<lambda>" else []
                if len(lambdas) == 1 or function.__globals__.get(name) is function:
                    text = _rename(ast.unparse(lambdas[0]), enclosed) if lambdas else name
                    self.add(path, globals_used_by(ast.parse(text).body[0]))
                    return self._without_clashes(text)
            elif function.__module__.partition(".")[0] == "torch":
                return f"{function.__module__}.{name}"
        raise MutkernError(
            f"{self._folder / PROBLEM_FILE}: to be copied into a checker, {role} must be a lambda, or a "
            "function defined at the top level of a file in this folder, and close over nothing but numbers"
        )

    def add_class(self, kind: type) -> None:
        """Copies a class that the problem defines or imports by name, or else imports it."""
        self.add(self._folder / PROBLEM_FILE, [kind.__name__])
        if kind.__name__ not in self.names:
            self.imports.add((kind.__module__, kind.__name__))

    def text(self) -> str:
        """Returns the source of everything that has been copied, apart from the imports."""
        return self._without_clashes(joined(self.definitions.values()))

    def _without_clashes(self, text: str) -> str:
        return _rename(text, {name: f"own_{name}" for name in self.names if name in self._reserved})


def bound_by(node: ast.AST) -> set[str]:
    """Returns the global names that a statement defines, imports or changes."""
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
            return {name}
        case ast.alias():
            return {node.asname or node.name.partition(".")[0]}
        case ast.Subscript(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()):
            return _names_in(node.value)
        case ast.Lambda() | ast.comprehension():
            return set()
    return set().union(*map(bound_by, ast.iter_child_nodes(node)))


def globals_used_by(*statements: ast.stmt) -> set[str]:
    """Returns the global names in these statements. A local with the name of a global does not count."""
    module = ast.Module([*statements], [])
    used, codes = set[str](), [compile(module, "", "exec", dont_inherit=True)]
    for code in codes:
        used.update(code.co_names)
        codes += [constant for constant in code.co_consts if isinstance(constant, type(code))]
    return used & _names_in(module)


def joined(definitions: Iterable[Definition]) -> str:
    """Joins definitions with the blank lines that a formatter would put between them."""
    result, gap = "", ""
    for statement, text in definitions:
        is_block = isinstance(statement, ast.FunctionDef | ast.ClassDef)
        result += ("\n\n\n" if is_block and result else gap) + text
        gap = "\n\n\n" if is_block else "\n"
    return result


@functools.lru_cache(maxsize=32)  # each checker takes from the same few files of mutkern's, many times
def _statements_in(text: str) -> list[tuple[ast.stmt, set[str], Callable[[], set[str]]]]:
    """Each top-level statement, the names that it binds, and a function that gives those that it uses."""
    body = ast.parse(text).body
    return [(s, bound_by(s), functools.cache(functools.partial(globals_used_by, s))) for s in body]


def _names_in(node: ast.AST) -> set[str]:
    return {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}


def _read(path: Path) -> str:
    """Returns the text that Python executed, even if the file has changed since."""
    return "".join(linecache.getlines(str(path))) or read_text(path)


def _text_of(statement: ast.stmt, lines: list[str]) -> str:
    first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ()))) - 1
    while first and lines[first - 1].startswith("#"):
        first -= 1
    return "\n".join(lines[first : statement.end_lineno])


def _enclosed_numbers(function: FunctionType) -> dict[str, str] | None:
    """Returns the variables of a closure as source text, or None unless all of them are numbers."""
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    if not all(type(value) in (int, float, bool) and math.isfinite(value) for value in values):
        return None
    texts = (repr(value) if value >= 0 else f"({value!r})" for value in values)
    return dict(zip(function.__code__.co_freevars, texts, strict=True))


def _lambdas_at(path: Path, function: FunctionType) -> list[ast.Lambda]:
    """Returns the lambdas in a file from which this function may have been compiled."""
    code = function.__code__
    places = {(line, column) for line, _, column, end in code.co_positions() if end}
    nodes = (node for node in ast.walk(ast.parse(_read(path))) if isinstance(node, ast.Lambda))
    on_line = (node for node in nodes if node.lineno == code.co_firstlineno)
    return [node for node in on_line if (node.body.lineno, node.body.col_offset) in places]


def _rename(text: str, names: Mapping[str, str]) -> str:
    """Replaces identifiers, except where they are attributes, and keeps the layout and the comments."""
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
