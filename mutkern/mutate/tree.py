"""The syntax tree that both parsers are converted to, and what a language must supply."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

MAX_SOURCE_BYTES, MAX_NESTING = 2**20, 200
ATOMIC = 100  # the precedence of whatever never needs parentheses
# What $ and $$ become in a pattern, so that placeholders parse as ordinary names.
ONE, MANY = "mutkern_one_", "mutkern_many_"
SITE = "site"  # in a condition, the whole match

# What operations.py finds: the statements of Hopper's asynchronous operations, and their operands.
OPERATION_FACTS = {
    "barrier-init": "the initialisation of an mbarrier",
    "barrier-expect": "the announcement of the bytes that an mbarrier waits for",
    "barrier-arrive": "an arrival at an mbarrier",
    "barrier-wait": "a wait at an mbarrier",
    "release": "an arrival, with the `if` that lets one thread make it",
    "bulk-load": "a TMA load",
    "bulk-store": "a TMA store",
    "warpgroup-mma": "a wgmma",
    "group-commit": "the commit of a group of wgmmas or TMA stores",
    "group-wait": "the wait for such groups",
    "async-fence": "a proxy, wgmma or barrier-initialisation fence",
    "cluster-sync": "a barrier of a whole cluster",
    "grid-wait": "the wait for the kernel before, in a dependent launch",
    "repeatable": "a wait or fence that has no effect the second time",
    "phase": "the parity that a wait is for",
    "byte-count": "the bytes that an mbarrier expects",
    "arrival-count": "the arrivals that an mbarrier expects",
    "pending-count": "the groups that a wait leaves in flight",
    "accumulate-flag": "whether a wgmma adds to its accumulator",
    "stage": "the index of an operation's barrier or buffer",
    "coordinates": "the list of a TMA copy's coordinates",
    "coordinate": "one of them",
    "extents": "the list of a tensor descriptor's sizes",
    "extent": "one of them",
    "matrix-stride": "a stride in a wgmma's descriptor",
    "matrix-swizzle": "the swizzle mode in a wgmma's descriptor",
}
# What a rule's conditions can ask of a node.
FACTS = {
    **OPERATION_FACTS,
    "float": "a floating-point value",
    "int": "an integer value",
    "pointer": "an address",
    "narrow": "in CUDA, a floating-point value of 16 bits, or a vector of them or of floats",
    "name": "a plain variable",
    "argument": "a parameter of its function, not a constant",
    "size": "in launch code, a variable that is unpacked from a shape",
    "unique": "the only occurrence of this code in its function, or in a kernel with that function",
    "literal": "a number written out",
    "comparison": "a comparison, or several joined",
    "target": "assigned to, or its address is taken",
    "index": "part of a subscript or of pointer arithmetic",
    "condition": "part of a loop's, branch's or ?: condition",
    "loop-header": "part of a for loop's header",
    "loop": "inside a loop's body",
    "declaration": "part of a declared array's size",
    "optional": "an argument that the call can do without, or its keyword",
    "wide": "an integer of 64 bits; in Triton, a parameter that is annotated as one",
    "paired": "an argument that is the counterpart of the one before it, as `w` is of `h`",
    "whole-axis": "in an autotuner's configuration, a tile size that no loop or grid steps by",
    "decorator": "a decorator",
    "launch": "a launch; in Python, of a Triton function and not of a kernel that was kept compiled",
    "preparation": "in C++, an allocation, memset or attribute before a launch, or part of its size",
    "grid": "in C++, part of the computation of a grid",
    "grid-shape": "in C++, the `dim3` of a grid",
    "grid-size": "in C++, the number of blocks along one axis",
    "block-size": "in C++, the number of threads along x",
    "shared": "in C++, part of the computation of a launch's dynamic shared memory",
    "shared-size": "in C++, the bytes of dynamic shared memory that a launch is given",
    "default-limit": "a `shared-size` in a file that raises no kernel's limit",
    "stream": "in C++, the stream of a launch or a memset",
}


class ParseError(Exception):
    """A source file or a pattern cannot be parsed."""

    pass


def require_shallow(root: Any, children: Callable[[Any], Iterable[Any]]) -> None:
    """Refuses a tree that is nested too deeply.

    The matcher and the parsers are recursive, and libcst's parser would overflow the native stack.
    """
    level = [root]
    for _ in range(MAX_NESTING):
        if not (level := [child for node in level for child in children(node)]):
            return
    raise ParseError(f"it is nested more than {MAX_NESTING} levels deep")


@dataclass(eq=False)
class Node:
    """A node of the syntax tree.

    Punctuation, comments and parentheses are left out. `start` and `end` count characters.
    """

    kind: str
    start: int
    end: int
    token: str | None = None  # for a leaf; equal numbers have equal tokens however they are written
    children: list[Node] = field(default_factory=list)
    role: str = ""  # what it is to its parent, such as "left"
    parent: Node | None = None
    parenthesised: bool = False
    broken: bool = False  # holds, or lies directly in, something that the parser could not read
    # The rest are for a node that is not in the file, but is part of another reading of one that is.
    render: Callable[[], str] | None = None  # gives its code
    stands_for: Node | None = None  # at the top of a reading, the node in the file
    is_merged: bool = False  # the file repeats some of its parts, so they cannot be edited one by one

    def __post_init__(self) -> None:
        for child in self.children:
            child.parent = self

    def child(self, role: str) -> Node | None:
        return next((child for child in self.children if child.role == role), None)

    def walk(self) -> Iterator[Node]:
        pending = [self]
        while pending:
            node = pending.pop()
            yield node
            pending += reversed(node.children)

    def path_to_root(self) -> Iterator[Node]:
        """Yields this node, and then its ancestors."""
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent

    def enclosing(self, kind: str) -> Node | None:
        """The nearest node of this kind among this node and its ancestors."""
        return next((outer for outer in self.path_to_root() if outer.kind == kind), None)

    def tokens(self) -> list[str]:
        return [node.token for node in self.walk() if node.token is not None]


class ParsedFile(Protocol):
    """A parsed file."""

    text: str
    root: Node
    comments: list[tuple[int, int]]

    def __init__(self, text: str) -> None: ...

    @classmethod
    def fragment(cls, code: str) -> tuple[ParsedFile, list[Node]]:
        """Parses one expression, or any number of statements."""

    def language_of(self, node: Node) -> str | None:
        """The language whose rules apply to a node, or None if it is never mutated."""

    def facts(self, node: Node, guess: bool = False) -> set[str]:
        """With `guess`, the type of a name is taken from the name itself if nothing else tells it."""

    def enclosing_function(self, node: Node) -> Node | None: ...

    def is_in_scope(self, first: Node, use: Node) -> bool:
        """Whether the variable whose first occurrence is `first` can be named at `use`."""

    def function_of(self, node: Node) -> str: ...

    def __hash__(self) -> int: ...

    def assignment(self, node: Node) -> tuple[Node, Node] | None:
        """The name and the value, if this node declares or plainly assigns a variable."""

    def is_statement(self, node: Node) -> bool: ...

    def precedence(self, node: Node) -> int: ...

    def required_precedence(self, node: Node) -> int:
        """The lowest precedence that an expression can have in this place without parentheses."""

    def as_statements(self, place: Node, statements: list[str], comments: list[str]) -> str:
        """Joins statements and comments into text that can replace the statement `place`."""

    def with_comments(self, expression: str, comments: list[str]) -> str: ...


@functools.lru_cache(maxsize=2**14)
def definition(source: ParsedFile, name: Node) -> Node | None:
    """The value that was last assigned to a variable above this use, in its block or an enclosing one."""
    if not (name.token or "").isidentifier() or name.render:
        return None
    for inner in name.path_to_root():
        if inner.parent is None or ((pair := source.assignment(inner.parent)) and pair[0] is name):
            return None
        for earlier in reversed(inner.parent.children[: inner.parent.children.index(inner)]):
            for node in (earlier, *earlier.children):
                if (pair := source.assignment(node)) and pair[0].token == name.token:
                    return pair[1]
    return None


def all_hold(conditions: tuple[str, ...], facts: set[str] | frozenset[str]) -> bool:
    return all(
        (condition.removeprefix("not ") in facts) != condition.startswith("not ") for condition in conditions
    )


def code_of(source: ParsedFile, node: Node) -> str:
    return node.render() if node.render else source.text[node.start : node.end]


def compact(source: ParsedFile, nodes: list[Node]) -> str:
    """The code of some nodes, without white space."""
    return ",".join("".join(code_of(source, node).split()) for node in nodes)


def line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def indent_at(text: str, position: int) -> str | None:
    """The white space before `position`, or None if it is not the first thing on its line."""
    before = text[text.rfind("\n", 0, position) + 1 : position]
    return None if before.strip() else before
