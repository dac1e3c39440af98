"""Guesses whether a Triton or Python expression is a float, an integer, a pointer or a mask.

Kernels declare no types, so the guess follows assignments from `tl.load`, `tl.arange` and the like.
As with CUDA, it only steers rules to the right sites.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from mutkern.mutate.tree import Node

_INT_CALLS = (
    "arange",
    "program_id",
    "num_programs",
    "cdiv",
    "range",
    "static_range",
    "next_power_of_2",
    "argmax",
)
_FLOAT_CALLS = (
    "load",
    "exp",
    "exp2",
    "log",
    "log2",
    "sqrt",
    "rsqrt",
    "sigmoid",
    "dot",
    "float",
    "erf",
    "sin",
    "cos",
)
_MEMORY_CALLS = ("load", "store", "atomic_add", "atomic_max", "atomic_min", "make_block_ptr")
_PROMOTION_ORDER = ("other", "mask", "int", "float", "pointer")


class Types:
    def __init__(self, root: Node) -> None:
        self._names: dict[tuple[Node | None, str], str] = {}
        assignments = [pair for node in root.walk() if (pair := assignment(node))]
        addresses = [
            arguments[0]
            for node in root.walk()
            if _callee(node) in _MEMORY_CALLS and (arguments := _args(node))
        ]
        # An address starts with its pointer, and so does the value that the pointer was given.
        for address in addresses:
            base = _leftmost(address)
            if base.kind == "Name" and self._names.get(_key(base)) != "pointer":
                self._names[_key(base)] = "pointer"
                addresses += [value for target, value in assignments if _key(target) == _key(base)]
        # Whatever else an address or a loop's range is computed from is an integer, even if it is loaded.
        self._offsets: set[Node] = set()
        sums = addresses + [
            bound for node in root.walk() if _callee(node) == "range" for bound in _args(node)
        ]
        sums += [
            node.children[-1]
            for node in root.walk()
            if node.kind == "AugAssign" and self._of_without_neighbour(node.children[0]) == "pointer"
        ]
        for part in (part for whole in sums for part in _operands(whole)):
            self._offsets.add(part)
            if part.kind == "Name" and _key(part) not in self._names:
                self._names[_key(part)] = "int"
                sums += [value for target, value in assignments if _key(target) == _key(part)]
        for target, value in assignments:
            self._names.setdefault(_key(target), self.of(value))

        self._roles: dict[tuple[Node | None, str], str] = {}
        for node in root.walk():
            if node.kind == "Param" and "constexpr" not in node.tokens():
                self._roles[_key(node.children[0])] = "argument"
            elif node.kind == "Assign" and "shape" in node.children[-1].tokens():
                self._roles |= {_key(name): "size" for name in node.children[0].walk() if name.kind == "Name"}
        # Every rule asks about every part of an expression. Only now are the answers final.
        self.of = functools.cache(self.of)  # type: ignore[method-assign]

    def roles(self, node: Node) -> set[str]:
        return {self._roles[_key(node)]} if node.kind == "Name" and _key(node) in self._roles else set()

    def of(self, node: Node) -> str:
        kind, children = node.kind, node.children
        if kind in ("Integer", "Float", "Comparison"):
            return {"Integer": "int", "Float": "float", "Comparison": "mask"}[kind]
        if kind == "Name":
            return (
                self._names.get(_key(node))
                or self._names.get((None, node.token or ""))
                or _type_of_neighbour(node, self)
            )
        if kind == "BinaryOperation":
            if children[1].kind == "Divide":
                return "float"
            return max(
                (self._of_without_neighbour(children[0]), self._of_without_neighbour(children[2])),
                key=_PROMOTION_ORDER.index,
            )
        if kind in ("UnaryOperation", "Subscript"):
            return self._of_without_neighbour(children[-1] if kind == "UnaryOperation" else children[0])
        return self._result(node) if kind == "Call" else "other"

    def _of_without_neighbour(self, node: Node) -> str:
        """Like `of`, but a name does not borrow its neighbour's type."""
        if node.kind == "Name":
            return self._names.get(_key(node)) or self._names.get((None, node.token or ""), "other")
        return self.of(node)

    def _result(self, call: Node) -> str:
        name, arguments = _callee(call), _args(call)
        if name in _INT_CALLS or call in self._offsets:
            return "int"
        if name in _FLOAT_CALLS:
            return "float"
        if name in ("to", "zeros", "full"):
            return (
                "int"
                if any(word.startswith(("int", "uint")) for a in arguments for word in a.tokens())
                else "float"
            )
        return max(
            map(self._of_without_neighbour, arguments[name == "where" :][: 2 if name != "sum" else 1]),
            key=_PROMOTION_ORDER.index,
            default="other",
        )


def _type_of_neighbour(name: Node, types: Types) -> str:
    """A scalar argument has no known type. It takes that of the operand next to it."""
    operation = name.parent
    if operation is not None and operation.kind == "ComparisonTarget":
        operation = operation.parent
    if operation is None or operation.kind not in ("BinaryOperation", "Comparison"):
        return "other"
    operands = (
        child.children[-1] if child.kind == "ComparisonTarget" else child for child in operation.children
    )
    strongest = max(map(types._of_without_neighbour, operands), key=_PROMOTION_ORDER.index)
    return "int" if strongest == "pointer" else strongest


def assignment(node: Node) -> tuple[Node, Node] | None:
    target = node.child("targets") or node.child("target")
    value = node.child("iter" if node.kind == "For" else "value")
    if node.kind in ("Assign", "AnnAssign", "For") and target and value and target.kind == "Name":
        return target, value
    return None


def _callee(node: Node) -> str:
    return (node.children[0].tokens() or [""])[-1] if node.kind == "Call" else ""


def _args(call: Node) -> list[Node]:
    return [child for child in call.children if child.role == "args"]


def _operands(node: Node) -> Iterator[Node]:
    """The names and calls that an integer formula is made of."""
    if node.kind in ("Name", "Call"):
        yield node
    if node.kind == "BinaryOperation":
        parts = node.children[::2]
    elif node.kind == "Subscript" or _callee(node) == "to":
        parts = node.children[0].children[:1] if node.kind == "Call" else node.children[:1]
    else:
        parts = _args(node) if _callee(node) in ("minimum", "maximum") else []
    for part in parts:
        yield from _operands(part)


def _leftmost(node: Node) -> Node:
    while node.kind in ("BinaryOperation", "Subscript"):
        node = node.children[0]
    return node


def _key(name: Node) -> tuple[Node | None, str]:
    return next(
        (outer for outer in name.path_to_root() if outer.kind == "FunctionDef"), None
    ), name.token or ""
