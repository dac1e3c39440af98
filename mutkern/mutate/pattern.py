"""Structural patterns. `$A` stands for one node, `$$A` for any number of arguments or statements.

`$S;` stands for a statement. A name that appears twice must match the same code, except `$_` and `$$_`.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from mutkern.mutate.tree import MANY, ONE, Node, ParsedFile, ParseError

_STATEMENT_WRAPPERS = ("expression_statement", "Expr")


@dataclass(frozen=True)
class Match:
    """One way in which a pattern matches. `bound` gives the nodes of each placeholder."""

    bound: dict[str, list[Node]]
    counterpart: dict[Node, Node]  # for each node of the pattern, other than a `$$`, the node that it matched


class Pattern:
    """The parsed pattern or replacement of a rule."""

    def __init__(self, code: str, language: type[ParsedFile]) -> None:
        self.source, self.nodes = language.fragment(code.replace("$$", MANY).replace("$", ONE))
        self.names = {name for top in self.nodes for node in top.walk() if (name := placeholder(node))}
        if any(placeholder(node) == "" for top in self.nodes for node in top.walk()):
            raise ParseError("a `$` needs a name after it")

    @property
    def is_statements(self) -> bool:
        return all(map(self.source.is_statement, self.nodes))

    def matches(
        self, source: ParsedFile, node: Node, known: dict[str, list[Node]] | None = None
    ) -> Iterator[Match]:
        """Yields each way in which the pattern matches the code that starts at `node`."""
        first = self.nodes[0]
        if first.token is None and first.kind != node.kind and placeholder(first) is None:
            return  # most nodes end here, before anything is allocated
        run = [node]
        if len(self.nodes) > 1 and node.parent is not None:
            siblings = node.parent.children
            following = siblings[siblings.index(node) :][: len(self.nodes)]
            run = [other for other in following if other.role == node.role]
        if source.is_statement(node) == self.is_statements and not any(part.broken for part in run):
            yield from _match_list(source, self.nodes, run, Match(known or {}, {}), top=True)


def placeholder(node: Node) -> str | None:
    """The name of a `$` or `$$` placeholder, or None if the node is not one."""
    if node.kind in _STATEMENT_WRAPPERS and len(node.children) == 1:
        node = node.children[0]
    token = node.token or ""
    return token.removeprefix(ONE).removeprefix(MANY) if token.startswith((ONE, MANY)) else None


def is_variadic(node: Node) -> bool:
    return placeholder(node) is not None and node.tokens()[0].startswith(MANY)


def same_code(a: Node, b: Node) -> bool:
    if a.token is not None or b.token is not None:
        return a.token == b.token
    return a.kind == b.kind and _same_nodes(a.children, b.children)


def _same_nodes(a: list[Node], b: list[Node]) -> bool:
    return len(a) == len(b) and all(map(same_code, a, b))


def _bind(match: Match, name: str, nodes: list[Node]) -> Iterator[Match]:
    earlier = match.bound.get(name)
    if name == "_" or (earlier is not None and _same_nodes(earlier, nodes)):
        yield match
    elif earlier is None:
        yield Match({**match.bound, name: nodes}, match.counterpart)


def _match(source: ParsedFile, pattern: Node, node: Node, match: Match) -> Iterator[Match]:
    name = placeholder(pattern)
    differs = pattern.token != node.token or (pattern.token is None and pattern.kind != node.kind)
    if name is None and differs:
        return
    match = Match(match.bound, {**match.counterpart, pattern: node})
    wants_statement = pattern.kind in _STATEMENT_WRAPPERS
    if name is None:
        yield from _match_list(source, pattern.children, node.children, match)
    elif source.is_statement(node) == wants_statement and not node.kind.startswith("Arg"):
        yield from _bind(match, name, [node])


def _match_list(
    source: ParsedFile, patterns: list[Node], nodes: list[Node], match: Match, top: bool = False
) -> Iterator[Match]:
    if not patterns:
        if not nodes:
            yield match
    elif is_variadic(patterns[0]):
        for count in range(len(nodes) + 1):
            for partial in _bind(match, placeholder(patterns[0]) or "", nodes[:count]):
                yield from _match_list(source, patterns[1:], nodes[count:], partial)
    elif nodes and (top or patterns[0].role == nodes[0].role):
        for partial in _match(source, patterns[0], nodes[0], match):
            yield from _match_list(source, patterns[1:], nodes[1:], partial, top)
