"""Guesses whether a CUDA expression is a float, an integer or a pointer, from the file's declarations.

A guess only steers rules to the right sites. A wrong one yields a mutant that fails to compile or
finds no witness, and so stays out of every rate.
"""

import functools
from typing import NamedTuple

from mutkern.mutate.names import likely_type
from mutkern.mutate.tree import Node

_FLOAT_WORDS = ("float", "double", "half", "bfloat")
_INT_WORDS = ("int", "long", "short", "unsigned", "size_t", "char")
_WIDE_WORDS = {"long", "int64_t", "uint64_t", "size_t", "ptrdiff_t"}
_BUILT_IN_INDICES = ("threadIdx", "blockIdx", "blockDim", "gridDim", "warpSize")
_ARITHMETIC = ("+", "-", "*", "/", "%", "<<", ">>", "&", "|", "^")
_MATH = (
    "exp exp2 expm1 log log2 log1p sqrt rsqrt pow fabs fmax fmin fma sin cos tanh erf round rint floor ceil"
)
_FLOAT_FUNCTIONS = {
    f"{pre}{name}{post}" for name in _MATH.split() for pre in ("", "__") for post in ("", "f")
}
_FLOAT_FUNCTIONS |= {"__half2float", "__bfloat162float", "__fdividef"}


class _Type(NamedTuple):
    base: str  # "float", "int" or "other"
    depth: int = 0  # levels of pointer or array
    narrow: bool = False  # not a plain float: 16 bits wide, or several values
    wide: bool = False  # an integer of 64 bits


_OTHER = _Type("other")


class Types:
    """The guessed types of the expressions in one CUDA file. With `by_name`, names are evidence too."""

    def __init__(self, root: Node, by_name: bool = False) -> None:
        self._by_name = by_name
        # A template's type parameter is nearly always the element type.
        self._generic = {n.tokens()[-1] for n in root.walk() if n.kind == "type_parameter_declaration"}
        self._declared: dict[tuple[Node | None, str], _Type] = {}
        self._arguments: set[tuple[Node | None, str]] = set()
        for node in root.walk():
            if (type_node := node.child("type")) is not None:
                for declarator in (child for child in node.children if child.role == "declarator"):
                    self._declare(node, type_node, declarator)
        # Every rule asks about every node. The answers can be cached now that all names are declared.
        self._infer = functools.cache(self._infer)  # type: ignore[method-assign]

    def of(self, node: Node) -> str:
        type = self._infer(node)
        return "pointer" if type.depth else type.base

    def is_argument(self, name: Node) -> bool:
        return (_function(name), name.token) in self._arguments

    def is_narrow(self, node: Node) -> bool:
        return self._infer(node).narrow

    def is_wide(self, node: Node) -> bool:
        return self._infer(node).wide and not self._infer(node).depth

    def _declare(self, declaration: Node, type_node: Node, declarator: Node) -> None:
        value = declarator.child("value")
        type = self._infer(value) if type_node.tokens() == ["auto"] and value else self._named(type_node)
        while declarator.children:
            if declarator.kind in ("pointer_declarator", "array_declarator"):
                type = type._replace(depth=type.depth + 1)
            declarator = declarator.child("declarator") or declarator.children[-1]
        self._declared[_function(declaration.parent), declarator.token or ""] = type
        if declaration.kind == "parameter_declaration" and _function(declaration):
            self._arguments.add((_function(declaration), declarator.token or ""))

    def _named(self, type_node: Node) -> _Type:
        words = type_node.tokens()
        name, depth = " ".join(words), words.count("*")
        wide = not _WIDE_WORDS.isdisjoint(words)
        if self._by_name and likely_type(name) == "int":  # such as `index_t` or `IdType`
            return _Type("int", depth, wide=wide)
        if any(word in name for word in _FLOAT_WORDS) or self._generic & set(words):
            return _Type("float", depth, not {"float", "double", *self._generic} & set(words))
        return _Type("int" if any(word in name for word in _INT_WORDS) else "other", depth, wide=wide)

    def _look_up(self, node: Node) -> _Type:
        name = node.token or ""
        found = self._declared.get((_function(node), name)) or self._declared.get((None, name))
        if self._by_name and (found or _OTHER) == _OTHER and likely_type(name) != "other":
            return _Type(likely_type(name))
        return found or (_Type("int") if name in _BUILT_IN_INDICES else _OTHER)

    def _infer(self, node: Node) -> _Type:
        kind, children = node.kind, node.children
        if kind == "number_literal":
            return _Type("int" if (node.token or "").lstrip("-").isdigit() else "float")
        if kind in ("identifier", "field_identifier"):
            return self._look_up(node)
        if kind == "qualified_identifier" and self._by_name:
            return self._infer(children[-1])
        if kind == "field_expression":
            member, whole = self._look_up(children[-1]), self._infer(children[0])
            is_component = children[-1].token in ("x", "y", "z", "w") and whole.base != "other"
            return _Type(whole.base) if is_component else member
        if kind in ("subscript_expression", "pointer_expression"):
            whole = self._infer(node.child("argument") or children[0])
            return whole._replace(depth=max(0, whole.depth + (1 if children[0].token == "&" else -1)))
        if kind == "cast_expression":
            return self._named(children[0])
        if kind in ("assignment_expression", "unary_expression", "update_expression"):
            return self._infer(node.child("left") or node.child("argument") or children[0])
        if kind == "conditional_expression":
            return self._common([c for c in children if c.role in ("consequence", "alternative")])
        if kind == "binary_expression" and children[1].token in _ARITHMETIC:
            return self._common([children[0], children[2]])
        return self._result(node) if kind == "call_expression" else _OTHER

    def _result(self, call: Node) -> _Type:
        function, arguments = call.children[0], call.children[-1].children
        name = (function.tokens() or [""])[0]
        if self._by_name and function.kind == "qualified_identifier":
            name = function.tokens()[-1]
        if name in _FLOAT_FUNCTIONS:
            return _Type("float")
        if name.startswith(("__float2half", "__float2bfloat", "__floats2")):
            return _Type("float", narrow=True)
        if name.endswith("_cast") or function.kind == "primitive_type":
            return self._named(function)
        if name in ("atomicAdd", "atomicSub") and arguments:
            return self._infer(arguments[-1])
        if name in ("min", "max", "abs"):
            return self._common(arguments)
        if name.startswith("__shfl") and len(arguments) > 1:
            return self._infer(arguments[1])
        return self._declared.get((None, name), _OTHER)

    def _common(self, operands: list[Node]) -> _Type:
        """The type of an operation on these operands. A pointer wins, then a float, then an integer."""
        types, order = map(self._infer, operands), ("other", "int", "float")
        return max(types, key=lambda t: (t.depth, order.index(t.base), t.wide), default=_OTHER)


def _function(node: Node | None) -> Node | None:
    return node.enclosing("function_definition") if node else None
