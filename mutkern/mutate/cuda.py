"""Parses CUDA C++ with tree-sitter."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Iterator

import tree_sitter
import tree_sitter_cuda

from mutkern.mutate.cuda_macros import Macro, without_macros
from mutkern.mutate.cuda_types import Types
from mutkern.mutate.names import follows_its_counterpart
from mutkern.mutate.tree import ATOMIC, Node, ParseError, indent_at, require_shallow

_PUNCTUATION = set("(){}[],;")
_BINARY = ("||", "&&", "|", "^", "&", "== !=", "< <= > >=", "<< >>", "+ -", "* / %")
_BINARY_PRECEDENCE = {op: 3 + level for level, ops in enumerate(_BINARY) for op in ops.split()}
_UNARY = 20
_PRECEDENCE = {
    "comma_expression": 0,
    "assignment_expression": 1,
    "conditional_expression": 2,
    **dict.fromkeys(
        ("unary_expression", "pointer_expression", "cast_expression", "update_expression"), _UNARY
    ),
}
_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_FACTS_OF_KIND = {"identifier": {"name"}, "number_literal": {"literal"}}
_FUNCTION = "function_definition"
_SCOPES = (_FUNCTION, "lambda_expression", "compound_statement", "for_statement")
_LOOPS = ("for_statement", "while_statement", "do_statement")
_NEVER_MUTATED = (
    "static_assert_declaration",
    "gnu_asm_expression",
    "template_parameter_list",
    "launch_bounds",
)


@functools.cache
def _parser() -> tree_sitter.Parser:
    return tree_sitter.Parser(tree_sitter.Language(tree_sitter_cuda.language()))


def _parse(text: str) -> tree_sitter.Node:
    require_shallow(root := _parser().parse(text.encode()).root_node, lambda node: node.children)
    return root


def _errors(raw: tree_sitter.Node) -> Iterator[tree_sitter.Node]:
    """The outermost nodes that the parser could not read, or had to make up."""
    if raw.is_error or raw.is_missing:
        yield raw
    elif raw.has_error:
        for child in raw.children:
            yield from _errors(child)


def _damage(root: tree_sitter.Node) -> int:
    return sum(1 + error.end_point.row - error.start_point.row for error in _errors(root))


class CudaSource:
    """A parsed CUDA file. `tree.ParsedFile` describes its methods.

    With `hide_macros`, a file that does not parse as it is written is parsed without its macros.
    `stand_in` is a text of the same length to parse in its place.
    """

    def __init__(self, text: str, hide_macros: bool = False, stand_in: str = "") -> None:
        self.text = text
        self.comments: list[tuple[int, int]] = []
        parsed, macros = stand_in or text, list[Macro]()
        raw = _parse(parsed)
        if hide_macros and raw.has_error:
            texts, macros = without_macros(parsed)
            raw, parsed = min(((_parse(other), other) for other in texts), key=lambda pair: _damage(pair[0]))
        # tree-sitter counts bytes.
        starts = itertools.accumulate((len(character.encode()) for character in parsed), initial=0)
        self._characters = {offset: i for i, offset in enumerate(starts)}
        self.root = self._convert(raw)
        self.unparsed = [self._span(error) for error in _errors(raw)]
        self._restore(macros, parsed)
        self._types = functools.cache(functools.partial(Types, self.root))
        self.facts = functools.cache(self.facts)  # type: ignore[method-assign]

    def _restore(self, macros: list[Macro], parsed: str) -> None:
        """Puts the words that hidden macros stand for back into the signatures of their functions."""
        bodies = [n for n in self.root.walk() if n.role == "body" and n.parent and n.parent.kind == _FUNCTION]
        bodies.sort(key=lambda body: body.start)
        for macro in macros:
            following = bodies[bisect.bisect(bodies, macro.start, key=lambda body: body.start) :]
            if not following or (function := following[0].parent) is None:
                continue
            if not parsed[macro.end : function.start].strip():
                function.start = min(function.start, macro.start)
                words = [Node("macro", macro.start, macro.end, word, parent=function) for word in macro.words]
                function.children[:0] = words

    def _span(self, raw: tree_sitter.Node) -> tuple[int, int]:
        return self._characters[raw.start_byte], self._characters[raw.end_byte]

    def _convert(self, raw: tree_sitter.Node) -> Node:
        children = []
        for i, raw_child in enumerate(raw.children):
            if raw_child.type == "comment":
                self.comments.append(self._span(raw_child))
            elif raw_child.type not in _PUNCTUATION:
                child = self._convert(raw_child)
                child.role = raw.field_name_for_child(i) or ""
                child.broken |= raw.is_error
                children.append(child)
        if raw.type == "parenthesized_expression" and len(children) == 1:
            children[0].parenthesised = True
            return children[0]
        start, end = self._span(raw)
        token = None if raw.child_count else self.text[start:end]
        if raw.type == "number_literal":
            token = _normalise_number(self.text[start:end])
        return Node(raw.type, start, end, token, children, broken=raw.has_error)

    @classmethod
    def fragment(cls, code: str) -> tuple[CudaSource, list[Node]]:
        is_expression = bool(code.strip()) and code.strip()[-1] not in ";}"
        source = cls(f"void f() {{ return ({code}); }}" if is_expression else f"void f() {{\n{code}\n}}")
        body = source.root.children[0].child("body")
        if source.root.broken or body is None or len(source.root.children) != 1:
            raise ParseError("it is not a CUDA expression or a list of statements")
        return source, body.children[0].children[-1:] if is_expression else body.children

    def language_of(self, node: Node) -> str | None:
        for outer in node.path_to_root():
            directive = outer.parent is not None and outer.parent.kind.startswith("preproc")
            if outer.kind in _NEVER_MUTATED or (directive and outer.role == "condition"):
                return None
            if outer.kind == _FUNCTION:
                # Host code never reaches the device, so an edit there could only be equivalent.
                # But a macro, or a qualifier such as constexpr, may also make it a device function.
                is_plain = [child.role for child in outer.children] == ["type", "declarator", "body"]
                return (
                    None if is_plain and not {"__global__", "__device__"} & signature_words(outer) else "cuda"
                )
        return "cuda"

    def facts(self, node: Node, guess: bool = False) -> set[str]:
        if node.render and not node.stands_for:
            return set()
        types = self._types(guess)
        facts = {types.of(node), *(["narrow"] if types.is_narrow(node) else [])}
        facts |= _FACTS_OF_KIND.get(node.kind, set())
        if node.kind == "identifier" and types.is_argument(node):
            facts.add("argument")
        if types.is_wide(node):
            facts.add("wide")
        if follows_its_counterpart(node):
            facts.add("paired")
        if any(inner.role == "operator" and inner.token in _COMPARISONS for inner in node.walk()):
            facts.add("comparison")
        if (parent := node.parent) is not None:
            assigned = parent.kind == "assignment_expression" and node.role == "left"
            addressed = parent.kind == "pointer_expression" and parent.children[0].token == "&"
            if assigned or addressed or parent.kind == "update_expression":
                facts.add("target")
        for inner, outer in itertools.pairwise(node.path_to_root()):
            arithmetic = outer.kind in ("binary_expression", "assignment_expression")
            if outer.kind == "subscript_argument_list" or (arithmetic and types.of(outer) == "pointer"):
                facts.add("index")
            if inner.role == "condition":
                facts.add("condition")
            if outer.kind in _LOOPS:
                facts.add("loop" if inner.role == "body" else "loop-header")
            if outer.kind == "array_declarator":
                facts.add("declaration")
        return facts

    def enclosing_function(self, node: Node) -> Node | None:
        return node.enclosing(_FUNCTION)

    def is_in_scope(self, first: Node, use: Node) -> bool:
        if first.role != "declarator":
            return (
                first.parent is not None and first.parent.kind != "qualified_identifier"
            )  # declared outside
        scopes = (outer for outer in first.path_to_root() if outer.kind in _SCOPES)
        end = (first.parent or first).end
        return end <= use.start and next(scopes, self.root) in use.path_to_root()

    def function_of(self, node: Node) -> str:
        function = node.enclosing(_FUNCTION)
        declarator = function.child("declarator") if function else None
        nodes = declarator.walk() if declarator else ()
        return next((n.token or "" for n in nodes if n.kind == "identifier"), "")

    def assignment(self, node: Node) -> tuple[Node, Node] | None:
        is_plain = node.kind == "assignment_expression" and node.children[1].token == "="
        return (node.children[0], node.children[-1]) if is_plain or node.kind == "init_declarator" else None

    def is_statement(self, node: Node) -> bool:
        return node.kind.endswith("_statement") or node.kind == "declaration"

    def precedence(self, node: Node) -> int:
        if node.kind == "binary_expression":
            return _BINARY_PRECEDENCE.get(node.children[1].token or "", 3)
        return _PRECEDENCE.get(node.kind, ATOMIC)

    def required_precedence(self, node: Node) -> int:
        parent = node.parent
        if parent is None or node.parenthesised:
            return 0
        if parent.kind == "binary_expression":
            return self.precedence(parent) + (node.role == "right")
        if parent.kind in ("subscript_expression", "field_expression", "call_expression"):
            return ATOMIC
        if self.precedence(parent) == _UNARY:
            return _UNARY + 1  # so that two minus signs never meet
        return 3 if parent.kind == "conditional_expression" else 1

    def as_statements(self, place: Node, statements: list[str], comments: list[str]) -> str:
        indent = indent_at(self.text, place.start)
        lead = "".join(f"{comment}\n{indent or ''}" for comment in comments)
        in_block = place.parent is not None and place.parent.kind == "compound_statement"
        if not in_block and len(statements) != 1:
            return lead + " ".join(("{", *statements, "}"))
        return lead + (" " if indent is None else f"\n{indent}").join(statements)

    def with_comments(self, expression: str, comments: list[str]) -> str:
        return (
            "".join(comment + ("\n" if comment.startswith("//") else " ") for comment in comments)
            + expression
        )


def outside_macro_blocks(node: Node) -> Node:
    """The node, or its nearest ancestor whose enclosing function is a real one.

    A block after a macro, as in `CUDA_KERNEL_LOOP(i, n) {...}`, parses as a function without a type.
    """
    block = node.enclosing(_FUNCTION)
    if block and not block.child("type") and block.parent and block.parent.enclosing(_FUNCTION):
        return outside_macro_blocks(block.parent)
    return node


def signature_words(function: Node) -> set[str]:
    """The tokens of a function definition outside its body, such as `__device__`."""
    return {token for child in function.children if child.role != "body" for token in child.tokens()}


def declared_name(function: Node | None) -> str:
    """The name of a function or a method. Ids hold `function_of`, which gives a method's first parameter."""
    node = function.child("declarator") if function else None
    while node and node.children:
        node = node.child("declarator") or node.child("name") or node.children[-1]
    return (node and node.token) or ""


def _normalise_number(text: str) -> str:
    text = text.lower().replace("'", "")
    try:
        if text.lstrip("-").startswith(("0x", "0b")) or not ("." in text or "e" in text):
            return str(int(text.rstrip("ul"), 0))
        return repr(float(text.rstrip("fl")))
    except ValueError:
        return text
