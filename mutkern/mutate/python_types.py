"""Guesses whether a Triton or Python expression is a float, an integer, a pointer or a mask.

Kernels declare no types, so the guess follows assignments from `tl.load`, `tl.arange` and the like.
As with CUDA, it only steers rules to the right sites.
"""

import collections
import functools
from collections.abc import Iterable, Iterator

from mutkern.mutate.names import likely_type
from mutkern.mutate.tree import Node

_INT_CALLS = "arange program_id num_programs cdiv range static_range next_power_of_2 argmax"
_FLOAT_CALLS = "load exp exp2 log log2 sqrt rsqrt sigmoid dot float erf sin cos"
_RESULT_TYPES = dict.fromkeys(_INT_CALLS.split(), "int") | dict.fromkeys(_FLOAT_CALLS.split(), "float")
_MEMORY_CALLS = ("load", "store", "atomic_add", "atomic_max", "atomic_min", "make_block_ptr")
_PROMOTION_ORDER = ("other", "mask", "int", "float", "pointer")


class Types:
    """The guessed types of the expressions in one Python file.

    With `by_name`, tuples are unpacked too, and a name that gets no type in these ways is judged by itself.
    """

    def __init__(self, root: Node, by_name: bool = False) -> None:
        self._by_name = by_name
        self._names: dict[tuple[Node | None, str], str] = {}
        assignments = [pair for node in root.walk() if (pair := assignment(node))]
        if by_name:
            assignments += [pair for node in root.walk() for pair in _unpacked(node)]
            assignments.sort(key=lambda pair: pair[0].start)
        values = collections.defaultdict(list)
        for target, value in assignments:
            values[_key(target)].append(value)
        addresses = [address for call in _calls(root, *_MEMORY_CALLS) for address in _args(call)[:1]]
        # An address starts with its pointer, and so does the value that the pointer was given.
        for address in addresses:
            base = _leftmost(address)
            if base.kind == "Name" and self._names.get(_key(base)) != "pointer":
                self._names[_key(base)] = "pointer"
                addresses += values[_key(base)]
        # Whatever else an address or a loop's range is computed from is an integer, even if it is loaded.
        self._offsets: set[Node] = set()
        sums = addresses + [bound for call in _calls(root, "range") for bound in _args(call)]
        increments = (node.children for node in root.walk() if node.kind == "AugAssign")
        sums += [value for target, *_, value in increments if self._strongest([target]) == "pointer"]
        for part in (part for whole in sums for part in _operands(whole)):
            self._offsets.add(part)
            if part.kind == "Name" and _key(part) not in self._names:
                self._names[_key(part)] = "int"
                sums += values[_key(part)]
        for target, value in assignments:
            self._names.setdefault(_key(target), self.of(value))

        self._roles: dict[tuple[Node | None, str], str] = {}
        self._wide: set[tuple[Node | None, str]] = set()
        for node in root.walk():
            if node.kind == "Param" and "constexpr" not in node.tokens():
                self._roles[_key(node.children[0])] = "argument"
                self._wide.update([_key(node.children[0])] * ("int64" in node.tokens()))
            elif node.kind == "Assign" and "shape" in node.children[-1].tokens():
                self._roles |= {_key(name): "size" for name in node.children[0].walk() if name.kind == "Name"}
        # Every rule asks about every node. The answers can be cached now that all names have a type.
        self.of = functools.cache(self.of)  # type: ignore[method-assign]

    def roles(self, node: Node) -> set[str]:
        if node.kind != "Name" or _key(node) not in self._roles:
            return set()
        return {self._roles[_key(node)], *["wide"] * (_key(node) in self._wide and node.role != "keyword")}

    def of(self, node: Node) -> str:
        kind, children = node.kind, node.children
        if kind in ("Integer", "Float", "Comparison"):
            return {"Integer": "int", "Float": "float", "Comparison": "mask"}[kind]
        if kind == "Name":
            return self._declared(node) or self._type_of_neighbour(node)
        if kind == "BinaryOperation":
            if children[1].kind == "Divide":
                return "float"
            return self._strongest([children[0], children[2]])
        if kind in ("UnaryOperation", "Subscript"):
            return self._strongest([children[-1] if kind == "UnaryOperation" else children[0]])
        return self._result(node) if kind == "Call" else "other"

    def _declared(self, name: Node) -> str | None:
        found = self._names.get(_key(name)) or self._names.get((None, name.token or ""))
        if self._by_name and found in (None, "other") and likely_type(name.token or "") != "other":
            return likely_type(name.token or "")
        return found

    def _strongest(self, operands: Iterable[Node]) -> str:
        """The type of an operation on these operands. A name does not take its neighbour's type here."""
        types = ((self._declared(n) or "other") if n.kind == "Name" else self.of(n) for n in operands)
        return max(types, key=_PROMOTION_ORDER.index, default="other")

    def _result(self, call: Node) -> str:
        name, arguments = _callee(call), _args(call)
        if call in self._offsets:
            return "int"
        if name in ("to", "zeros", "full"):
            is_integer = any(word.startswith(("int", "uint")) for a in arguments for word in a.tokens())
            return "int" if is_integer else "float"
        operands = arguments[1:3] if name == "where" else arguments[:1] if name == "sum" else arguments[:2]
        return _RESULT_TYPES.get(name) or self._strongest(operands)

    def _type_of_neighbour(self, name: Node) -> str:
        """Guesses the type of a scalar argument from the operand next to it."""
        operation = name.parent
        if operation is not None and operation.kind == "ComparisonTarget":
            operation = operation.parent
        if operation is None or operation.kind not in ("BinaryOperation", "Comparison"):
            return "other"
        operands = (n.children[-1] if n.kind == "ComparisonTarget" else n for n in operation.children)
        strongest = self._strongest(operands)
        return "int" if strongest == "pointer" else strongest


def assignment(node: Node) -> tuple[Node, Node] | None:
    target = node.child("targets") or node.child("target")
    value = node.child("iter" if node.kind == "For" else "value")
    if node.kind in ("Assign", "AnnAssign", "For") and target and value and target.kind == "Name":
        return target, value
    return None


def _unpacked(node: Node) -> list[tuple[Node, Node]]:
    """The names and values of `a, b = x, y`."""
    if node.kind != "Assign" or any(child.kind != "Tuple" for child in node.children):
        return []
    names, values = node.children[0].children, node.children[-1].children
    return [
        pair
        for pair in zip(names, values, strict=False)
        if len(names) == len(values) and pair[0].kind == "Name"
    ]


def _callee(node: Node) -> str:
    return (node.children[0].tokens() or [""])[-1] if node.kind == "Call" else ""


def _calls(root: Node, *names: str) -> list[Node]:
    return [node for node in root.walk() if _callee(node) in names]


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
    return name.enclosing("FunctionDef"), name.token or ""
