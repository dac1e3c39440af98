"""The parts of a test function that can be read from its source alone."""

import ast
import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from mutkern.checkers.process.cases import parameter_names
from mutkern.checkers.process.events import CaseSeen
from mutkern.subjects.library.variations.source import TestFile

_COMPARES = re.compile(r"close|assert|check|compare|equal|verify", re.IGNORECASE)
_TOLERANCE = re.compile(r"(^|_)[ar]?tol(_|s?$)|tolerance|ratio$|thresh|^(delta|abs|rel)$", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Comparison:
    """A call such as `assert_close(a, b)`, or an assertion such as `error < 1e-3`."""

    statement: ast.stmt
    node: ast.Call | ast.Compare
    tolerances: dict[int | str, ast.expr]  # by position or keyword


class TestFunction:
    """One function or method, with what pytest said about one of its cases."""

    def __init__(self, file: TestFile, node: ast.FunctionDef, seen: CaseSeen) -> None:
        self.file, self.node, self.seen, self.is_method = file, node, seen, "." in seen.function
        self.parameters = [argument.arg for argument in node.args.args[self.is_method :]]
        self.parameters = self.parameters[: len(self.parameters) - len(node.args.defaults)]
        self.nodes = [inner for statement in node.body for inner in ast.walk(statement)]
        self.body = "\n".join(map(file.source, node.body))
        self.comparisons = [found for node in self.nodes if (found := _comparison(node))]
        self.may_use_tf32 = "conv" in self.body.lower()  # as torch's convolutions do on a GPU
        self._taken = {*re.findall(r"\w+", file.source(node))}

    @classmethod
    def find(cls, file: TestFile, seen: CaseSeen) -> "TestFunction | None":
        node: ast.Module | ast.ClassDef | ast.FunctionDef = file.tree
        for name in seen.function.split("."):
            inner = [n for n in node.body if isinstance(n, ast.ClassDef | ast.FunctionDef) and n.name == name]
            if not inner:
                return None
            node = inner[-1]
        return (
            cls(file, node, seen)
            if isinstance(node, ast.FunctionDef) and file.starts_line(node.body[0])
            else None
        )

    def new_name(self, wanted: str) -> str:
        """Reserves a name that the function does not use yet."""
        names = itertools.chain([wanted, f"new_{wanted}"], (f"{wanted}_{n}" for n in itertools.count(2)))
        self._taken.add(name := next(name for name in names if name not in self._taken))
        return name

    @functools.cached_property
    def calls(self) -> list[ast.Call]:
        """The calls that can be moved into a lambda, outer ones first."""
        bound = re.compile(r"\b(super|locals|vars|yield|await)\b|:=")
        return [n for n in self.nodes if isinstance(n, ast.Call) and not bound.search(self.file.source(n))]

    def assignments(self) -> Iterator[tuple[ast.stmt, str, ast.expr]]:
        """Each name that gets the value of an expression, in a statement that has its lines to itself."""
        for node in self.nodes:
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value and self.file.starts_line(node):
                target = node.targets[0] if isinstance(node, ast.Assign) else node.target
                pairs = [(target, node.value)]
                if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                    pairs = list(zip(target.elts, node.value.elts, strict=False))
                yield from ((node, name.id, value) for name, value in pairs if isinstance(name, ast.Name))

    @functools.cached_property
    def tolerance_parameters(self) -> list[str]:
        used = {ast.unparse(value) for found in self.comparisons for value in found.tolerances.values()}
        return [name for name in self.parameters if name in used and name in dict(self.seen.arguments)]

    @functools.cached_property
    def tolerance_sites(self) -> list[ast.expr]:
        """The expressions that set the other tolerances. A local variable is followed to its values."""
        sites: list[ast.expr] = []
        for value in (value for found in self.comparisons for value in found.tolerances.values()):
            if (name := ast.unparse(value)) not in self.tolerance_parameters:
                own = [assigned for _, target, assigned in self.assignments() if target == name]
                is_plain = own and not any(isinstance(n, ast.Name) and n.id == name for n in _walk(own))
                sites += own if is_plain else [value]
        return list(dict.fromkeys(sites))

    @functools.cached_property
    def tables(self) -> dict[tuple[str, ...], ast.expr]:
        """The rows of each `parametrize`, by the names of their columns."""
        found = {}
        for call in (d for d in self.node.decorator_list if isinstance(d, ast.Call) and len(d.args) == 2):
            if ast.unparse(call.func).endswith("mark.parametrize") and not call.keywords:
                texts = [n.value for n in ast.walk(call.args[0]) if isinstance(n, ast.Constant)]
                found[tuple(parameter_names(",".join(map(str, texts))))] = call.args[1]
        return found


def is_tolerance(name: str) -> bool:
    return bool(_TOLERANCE.search(name))


def _walk(nodes: list[ast.expr]) -> Iterator[ast.AST]:
    return (inner for node in nodes for inner in ast.walk(node))


def _comparison(statement: ast.AST) -> Comparison | None:
    if not isinstance(statement, ast.Assert | ast.Expr):
        return None
    node = statement.test if isinstance(statement, ast.Assert) else statement.value
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Lt | ast.LtE) and len(node.ops) == 1:
        is_limit = _looks_like_tolerance(limit := node.comparators[0])
        return Comparison(statement, node, {1: limit}) if is_limit else None
    if not isinstance(node, ast.Call) or not _COMPARES.search(ast.unparse(node.func).rpartition(".")[2]):
        return None
    plain = itertools.takewhile(lambda argument: not isinstance(argument, ast.Starred), node.args)
    found: dict[int | str, ast.expr] = {
        n: x for n, x in enumerate(plain) if n > 1 and _looks_like_tolerance(x)
    }
    named = {k.arg: k.value for k in node.keywords if k.arg and is_tolerance(k.arg)}
    found |= {name: value for name, value in named.items() if ast.unparse(value) != "None"}
    return Comparison(statement, node, found)


def _looks_like_tolerance(node: ast.expr) -> bool:
    if isinstance(node, ast.Constant):
        return type(node.value) is float and 0 < node.value < 1
    return isinstance(node, ast.Name) and is_tolerance(node.id)
