"""Parses Triton kernels and launch code with libcst."""

from __future__ import annotations

import ast
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Iterator, Sequence

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from mutkern.mutate.launches import Launches
from mutkern.mutate.names import follows_its_counterpart
from mutkern.mutate.optional_arguments import is_optional
from mutkern.mutate.python_types import Types, assignment
from mutkern.mutate.tree import ATOMIC, MANY, Node, ParseError, indent_at, require_shallow
from mutkern.mutate.tuned_tiles import covers_whole_axis

_PUNCTUATION = (
    cst.BaseParenthesizableWhitespace,
    cst.TrailingWhitespace,
    cst.EmptyLine,
    cst.Comma,
    cst.Dot,
    cst.Colon,
    cst.Semicolon,
    cst.AssignEqual,
    cst.LeftParen,
    cst.RightParen,
    cst.LeftSquareBracket,
    cst.RightSquareBracket,
)
# Nodes that only wrap their children, which take their place.
_WRAPPERS = (cst.SimpleStatementLine, cst.SubscriptElement, cst.Index, cst.Element, cst.AssignTarget)
_LEVELS = (
    "Lambda NamedExpr Tuple",
    "IfExp",
    "Or",
    "And",
    "Not",
    "Comparison",
    "BitOr",
    "BitXor",
    "BitAnd",
    "LeftShift RightShift",
    "Add Subtract",
    "Multiply Divide FloorDivide Modulo MatrixMultiply",
    "Minus Plus BitInvert",
    "Power",
)
_PRECEDENCE = {name: level for level, names in enumerate(_LEVELS) for name in names.split()}
_OPERATIONS = ("BinaryOperation", "BooleanOperation", "UnaryOperation")
_NEVER_MUTATED = ("Annotation", "Assert", "Raise", "Import", "ImportFrom", "FormattedString")
_FACTS_OF_KIND = {"Name": {"name"}, "Integer": {"literal"}, "Float": {"literal"}}
_STATEMENTS = {
    kind.__name__
    for base in (cst.BaseSmallStatement, cst.BaseCompoundStatement)
    for kind in base.__subclasses__()
}
_JIT = "jit"


def is_jit(decorator: ast.expr) -> bool:
    """Whether a decorator makes its function a Triton function, as `@triton.jit` and `@jit(...)` do.

    This is the test that gives a mutant the language "triton". It looks only for the name `jit`, so it
    also accepts `@torch.jit.script`. It does not prove that the function is compiled to PTX.
    """
    return any(_JIT in (getattr(n, "id", None), getattr(n, "attr", None)) for n in ast.walk(decorator))


class PythonSource:
    """A parsed Python file. `tree.ParsedFile` describes its methods."""

    def __init__(self, text: str) -> None:
        self.text = text
        try:
            with warnings.catch_warnings(action="ignore"):
                require_shallow(ast.parse(text), ast.iter_child_nodes)
        except (RecursionError, MemoryError):
            raise ParseError("it is nested too deeply") from None
        except (SyntaxError, ValueError) as error:
            raise ParseError(f"line {getattr(error, 'lineno', 1)}: {getattr(error, 'msg', error)}") from None
        try:
            wrapper = MetadataWrapper(cst.parse_module(text), unsafe_skip_copy=True)
        except cst.ParserSyntaxError as error:
            raise ParseError(f"line {error.raw_line}: {error.message.splitlines()[0]}") from None
        self._positions = wrapper.resolve(PositionProvider)
        self._lines = [0, *itertools.accumulate(len(line) + 1 for line in text.split("\n"))]
        self.comments = sorted(self._span(raw) for raw in self._positions if isinstance(raw, cst.Comment))
        (self.root,) = self._convert(wrapper.module, "")
        self._types = functools.cache(functools.partial(Types, self.root))
        self._launches = Launches(self.root)
        self.facts = functools.cache(self.facts)  # type: ignore[method-assign]

    def _span(self, raw: cst.CSTNode) -> tuple[int, int]:
        start, end = self._positions[raw].start, self._positions[raw].end
        return self._lines[start.line - 1] + start.column, self._lines[end.line - 1] + end.column

    def _convert(self, raw: cst.CSTNode, role: str) -> list[Node]:
        children = [node for name, part in _parts(raw) for node in self._convert(part, name)]
        if isinstance(raw, _WRAPPERS) or (isinstance(raw, cst.Arg) and not raw.keyword and not raw.star):
            for child in children:
                child.role = role
            return children
        is_starred = isinstance(raw, cst.StarredElement) or (isinstance(raw, cst.Arg) and raw.star)
        if is_starred and (children[0].token or "").startswith(MANY):
            return [Node("Name", *self._span(raw), children[0].token, role=role)]
        children.sort(key=lambda child: child.start)
        kind, (start, end) = type(raw).__name__, self._span(raw)
        if isinstance(raw, cst.SimpleStatementSuite):  # a block on the line of its `if`
            kind = "IndentedBlock"
        token = None
        if isinstance(raw, cst.Integer | cst.Float):
            token = repr(raw.evaluated_value)
        elif isinstance(raw, cst.Name | cst.SimpleString):
            token = raw.value
        elif not children:
            token = "".join(self.text[start:end].split())
        elif isinstance(raw, cst.Arg):
            kind += raw.star
        node = Node(kind, start, end, token, children, role, parenthesised=bool(getattr(raw, "lpar", None)))
        if isinstance(raw, cst.Tuple) and raw.lpar:  # the parentheses are part of a tuple
            node.start, node.end = self._span(raw.lpar[-1])[0], self._span(raw.rpar[0])[1]
            node.parenthesised = False
        return [node]

    @classmethod
    def fragment(cls, code: str) -> tuple[PythonSource, list[Node]]:
        """Parses a pattern. A call is a statement only if a semicolon follows it."""
        source = cls(code.strip().replace(MANY, f"*{MANY}") + "\n")  # only *args may follow a keyword
        nodes = source.root.children
        is_expression = len(nodes) == 1 and nodes[0].kind == "Expr" and not code.strip().endswith(";")
        return source, nodes[0].children if is_expression else nodes

    def language_of(self, node: Node) -> str | None:
        path_to_root = list(node.path_to_root())
        if any(outer.kind in _NEVER_MUTATED for outer in path_to_root):
            return None
        for inner, outer in itertools.pairwise(path_to_root):
            decorators = [child for child in outer.children if child.kind == "Decorator"]
            if inner.role == "body" and any(_JIT in decorator.tokens() for decorator in decorators):
                return "triton"
        return "python"

    def facts(self, node: Node, guess: bool = False) -> set[str]:
        if node.render and not node.stands_for:
            return set()
        types = self._types(guess)
        facts = {types.of(node), *_FACTS_OF_KIND.get(node.kind, ()), *types.roles(node)}
        if node.role == "decorator":
            facts.add("decorator")
        if node.role in ("keyword", "args") and is_optional(self.root, node):
            facts.add("optional")
        if follows_its_counterpart(node):
            facts.add("paired")
        if covers_whole_axis(self.root, node):
            facts.add("whole-axis")
        if facts & {"mask"} or any(inner.kind == "Comparison" for inner in node.walk()):
            facts.add("comparison")
        if self._launches.takes_options(node):
            facts.add("launch")
        for inner, outer in itertools.pairwise(node.path_to_root()):
            if inner.role in ("target", "targets") and (inner is node or inner.kind == "Tuple"):
                facts.add("target")
            if inner.role == "slice" or (outer.kind == "BinaryOperation" and types.of(outer) == "pointer"):
                facts.add("index")
            if inner.role == "test":
                facts.add("condition")
            if outer.kind in ("For", "While"):
                facts.add("loop" if inner.role == "body" else "loop-header")
        return facts

    def enclosing_function(self, node: Node) -> Node | None:
        return node.enclosing("FunctionDef")

    def is_in_scope(self, first: Node, use: Node) -> bool:
        statement = next(filter(self.is_statement, first.path_to_root()), self.root)
        if statement.kind in ("FunctionDef", "For"):  # a parameter, or the variable of a loop
            return (statement.child("body") or statement) in use.path_to_root()
        return statement.end <= use.start and (statement.parent or self.root) in use.path_to_root()

    def function_of(self, node: Node) -> str:
        names = (outer.child("name") for outer in node.path_to_root() if outer.kind == "FunctionDef")
        return ".".join(name.token or "" for name in names if name)

    def assignment(self, node: Node) -> tuple[Node, Node] | None:
        return assignment(node) if node.kind != "For" else None

    def is_statement(self, node: Node) -> bool:
        return node.kind in _STATEMENTS

    def precedence(self, node: Node) -> int:
        if node.kind == "Tuple" and self.text[node.start] == "(":
            return ATOMIC
        operator = node.child("operator") if node.kind in _OPERATIONS else None
        return _PRECEDENCE.get((operator or node).kind, ATOMIC)

    def required_precedence(self, node: Node) -> int:
        parent = node.parent
        if parent is None or node.parenthesised or node.role == "operator":
            return 0
        if parent.kind in _OPERATIONS:
            binds_right = self.precedence(parent) == _PRECEDENCE["Power"]
            return self.precedence(parent) + (node.role != ("right" if binds_right else "left"))
        if parent.kind in ("Comparison", "ComparisonTarget", "IfExp"):
            return _PRECEDENCE[parent.kind.removesuffix("Target")] + 1
        binds_tightest = parent.kind in ("Attribute", "Subscript", "Call", "Arg*", "Arg**")
        return ATOMIC if binds_tightest and node.role in ("value", "func") else 1

    def as_statements(self, place: Node, statements: list[str], comments: list[str]) -> str:
        indent = indent_at(self.text, place.start)
        if indent is None:  # it shares its line with other code
            return "; ".join(statements or ["pass"]) + "".join(f"  {comment}" for comment in comments)
        return f"\n{indent}".join((*comments, *(statements or ["pass"])))

    def with_comments(self, expression: str, comments: list[str]) -> str:
        return "(" + "".join(f"  {comment}\n" for comment in comments) + f"{expression})"


def _parts(raw: cst.CSTNode) -> Iterator[tuple[str, cst.CSTNode]]:
    for field in dataclasses.fields(raw):
        value = getattr(raw, field.name)
        for part in value if isinstance(value, Sequence) else (value,):
            if isinstance(part, cst.CSTNode) and not isinstance(part, _PUNCTUATION):
                yield field.name, part
