"""Puts a statement in another place. A move is made only if it can compile and may change a result."""

import re
import textwrap
from collections.abc import Callable, Iterator

from mutkern.mutate.dataflow import BLOCKS, BRANCHES, LOOPS, effects, operator_of
from mutkern.mutate.operation_names import GROUP_WAIT, WAIT
from mutkern.mutate.operations import operations_of
from mutkern.mutate.rewrite import Edit
from mutkern.mutate.tree import Node, ParsedFile, indent_at

_BARRIER = re.compile(r"__syncthreads|__shfl|\bsync\b|debug_barrier")
_EXITS = ("return_statement", "break_statement", "continue_statement", "Return", "Break", "Continue")
_COMMUTING = ({"+=", "-=", "++", "--"}, {"*=", "/="}, {"&="}, {"|="})
_COPIES = {"contiguous", "clone", "detach", "to", "float"}
_REST_OF_LINE = re.compile(r"[ \t]*(?:(?://|#)[^\n]*)?(?=\n|\Z)")
_Insertions = list[Edit] | None


def moved(source: ParsedFile, statement: Node, destination: str) -> list[Edit]:
    """The edits that move a statement, or none if it has no such destination."""
    block = statement.parent
    if block is None or block.kind not in BLOCKS or len(block.children) < 2:
        return []
    if block.kind == "IndentedBlock" and not _has_own_lines(source.text, statement):
        return []
    insertions = DESTINATIONS[destination](source, statement)
    return [*insertions, _removal(source.text, statement)] if insertions else []


def _into_branch(source: ParsedFile, statement: Node) -> _Insertions:
    branch = next(_earlier(statement), None)
    if branch is None or branch.kind not in BRANCHES:
        return None
    while other := branch.child("alternative") or branch.child("orelse"):
        branch = other.children[-1] if other.kind == "else_clause" else other
    body = branch.child("consequence") or branch.child("body") if branch.kind not in LOOPS else None
    return _append(source.text, statement, body or branch)


def _into_loop(source: ParsedFile, statement: Node) -> _Insertions:
    loop = next(_earlier(statement), None)
    if loop is None or loop.kind not in LOOPS or not effects(statement).updated & effects(loop).updated:
        return None
    return _append(source.text, statement, loop.child("body") or loop)


def _after(kinds: tuple[str, ...]) -> Callable[[ParsedFile, Node], _Insertions]:
    def place(source: ParsedFile, statement: Node) -> _Insertions:
        outer = _owner(statement, kinds)
        if outer is None or outer.children[-1].children[-1:] != [statement]:
            return None
        own = effects(statement)
        if own.declared or (own.read | own.updated) & effects(outer).declared:
            return None
        return _insert_after(source.text, statement, outer)

    return place


def _before_loop(source: ParsedFile, statement: Node) -> _Insertions:
    if (loop := _owner(statement, LOOPS)) is None or statement.parent is None:
        return None
    own = effects(statement)
    rest = [
        effects(n)
        for n in (*loop.children, *statement.parent.children)
        if n not in (statement, statement.parent)
    ]
    local = {name for other in rest for name in other.declared} | (effects(loop).declared - own.declared)
    changed = {name for other in rest for name in other.updated}
    # What no pass changes may be computed once. A statement without variables is moved only from the top.
    matters = bool((own.read | own.written) & changed) if own.written else not any(_earlier(statement))
    if not matters or (own.read | own.updated) & local:
        return None
    return _insert_before(source.text, statement, loop)


def _before_update(source: ParsedFile, statement: Node) -> _Insertions:
    own = effects(statement)
    for other in _earlier(statement):
        if (own.read | own.updated) & effects(other).declared or _stops(source, other):
            return None
        if own.read & effects(other).updated:
            operators = {operator_of(statement), operator_of(other)}
            commute = own.updated == effects(other).updated and any(operators <= s for s in _COMMUTING)
            if commute or _moves_a_pointer(source, other) or _keeps_the_shape(source, other, statement):
                return None
            return _insert_before(source.text, statement, other)
    return None


def _before_use(source: ParsedFile, statement: Node) -> _Insertions:
    own = effects(statement)
    for other in _earlier(statement) if own.updated else ():
        if (own.read | own.updated) & effects(other).written or _stops(source, other):
            return None
        if own.updated & effects(other).read:
            return _insert_before(source.text, statement, other)
    return None


def _before_barrier(source: ParsedFile, statement: Node) -> _Insertions:
    """The earliest place at which the statement's variables are known, if that is above a barrier."""
    passed = []
    for other in _earlier(statement):
        if effects(statement).read & effects(other).written:
            break
        passed.append(other)
    if not any(_BARRIER.search(source.text, other.start, other.end) for other in passed):
        return None
    return _insert_before(source.text, statement, passed[-1])


def _up_to(kind: str, is_passed: bool) -> Callable[[ParsedFile, Node], _Insertions]:
    """Just above or just below the nearest earlier statement that holds an operation of this kind."""

    def place(source: ParsedFile, statement: Node) -> _Insertions:
        kinds, below = operations_of(source).kinds, None
        for other in _earlier(statement):
            is_found = any(kinds.get(node) == kind for node in other.walk())
            if is_found and not is_passed:
                return _insert_before(source.text, statement, below) if below else None
            if effects(statement).read & effects(other).written:
                return None
            if is_found:
                return _insert_before(source.text, statement, other)
            below = other
        return None

    return place


DESTINATIONS: dict[str, Callable[[ParsedFile, Node], _Insertions]] = {
    "into-branch": _into_branch,
    "into-loop": _into_loop,
    "after-branch": _after(BRANCHES),
    "after-loop": _after(LOOPS),
    "before-loop": _before_loop,
    "before-update": _before_update,
    "before-use": _before_use,
    "before-barrier": _before_barrier,
    "before-group-wait": _up_to(GROUP_WAIT, is_passed=True),
    "after-barrier-wait": _up_to(WAIT, is_passed=False),
}


def _earlier(statement: Node) -> Iterator[Node]:
    """The statements above this one in its block, the nearest first. Pragmas are left out."""
    siblings = statement.parent.children if statement.parent else [statement]
    return (node for node in reversed(siblings[: siblings.index(statement)]) if node.kind != "preproc_call")


def _owner(statement: Node, kinds: tuple[str, ...]) -> Node | None:
    """The loop or branch whose body holds the statement, if that is itself directly in a block."""
    outer = statement.parent.parent if statement.parent else None
    if outer is None or outer.kind not in kinds or outer.parent is None or outer.parent.kind not in BLOCKS:
        return None
    return outer


def _stops(source: ParsedFile, node: Node) -> bool:
    """Whether a statement is more than a step of a formula, so that nobody would write another across it."""
    is_more = any(n.kind in LOOPS or n.kind in _EXITS or n.kind.startswith("preproc_if") for n in node.walk())
    return is_more or node.broken or "__syncthreads" in source.text[node.start : node.end]


def _moves_a_pointer(source: ParsedFile, statement: Node) -> bool:
    """Reading through a pointer before it is moved is the same mistake as not moving it."""
    name = next(node for node in statement.walk() if node.token in effects(statement).updated)
    return {"pointer", "target"} <= source.facts(name, guess=True)


def _keeps_the_shape(source: ParsedFile, update: Node, reader: Node) -> bool:
    """Whether launch code only copies or converts a tensor, and the reader asks only for its sizes."""
    is_launch_code = source.language_of(update) == "python"
    return is_launch_code and "stride" not in reader.tokens() and not _COPIES.isdisjoint(update.tokens())


def _has_own_lines(text: str, node: Node) -> bool:
    return indent_at(text, node.start) is not None and bool(_REST_OF_LINE.match(text, node.end))


def _end_of_line(text: str, node: Node) -> int:
    return rest.end() if (rest := _REST_OF_LINE.match(text, node.end)) else node.end


def _removal(text: str, statement: Node) -> Edit:
    if not _has_own_lines(text, statement):
        return statement.start, statement.end, ""
    return text.rindex("\n", 0, statement.start), _end_of_line(text, statement), ""


def _code(text: str, statement: Node, indent: str) -> str:
    """A statement with its comment, and with the lines after its first indented for another place."""
    old = indent_at(text, statement.start)
    if old is None or not _has_own_lines(text, statement):
        return text[statement.start : statement.end]
    code = textwrap.dedent(old + text[statement.start : _end_of_line(text, statement)])
    return textwrap.indent(code, indent).lstrip()


def _insert_before(text: str, statement: Node, place: Node) -> _Insertions:
    siblings = place.parent.children if place.parent else [place]
    while (at := siblings.index(place)) and siblings[at - 1].kind == "preproc_call":
        place = siblings[at - 1]  # a pragma stays with its loop
    if (indent := indent_at(text, place.start)) is None:
        is_python = place.parent is not None and place.parent.kind == "IndentedBlock"
        return (
            None if is_python else [(place.start, place.start, f"{text[statement.start : statement.end]} ")]
        )
    return [(place.start, place.start, f"{_code(text, statement, indent)}\n{indent}")]


def _insert_after(text: str, statement: Node, place: Node) -> _Insertions:
    if not _has_own_lines(text, place):
        is_python = place.parent is not None and place.parent.kind == "IndentedBlock"
        return None if is_python else [(place.end, place.end, f" {text[statement.start : statement.end]}")]
    indent, end = indent_at(text, place.start) or "", _end_of_line(text, place)
    return [(end, end, f"\n{indent}{_code(text, statement, indent)}")]


def _append(text: str, statement: Node, body: Node) -> _Insertions:
    """Makes the statement the last of a body, unless a declaration there hides one of its variables."""
    last = body.children[-1] if body.kind in BLOCKS and body.children else body
    own = effects(statement)
    if own.declared or (own.read | own.updated) & _hidden_by(body):
        return None
    if last is not body:
        return (_insert_before if last.kind in _EXITS else _insert_after)(text, statement, last)
    if last.kind in _EXITS or body.kind in BLOCKS:
        return None
    return [
        (body.start, body.start, "{ "),
        (body.end, body.end, f" {text[statement.start : statement.end]} }}"),
    ]


def _hidden_by(body: Node) -> frozenset[str]:
    return effects(body).declared if body.kind == "compound_statement" else frozenset()
