"""Structural patterns. `$A` stands for one node, `$$A` for any number of arguments or statements.

`$S;` stands for a statement. A name that appears twice must match the same code, except `$_` and `$$_`.
"""

import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from mutkern.mutate.tree import MANY, ONE, Node, ParsedFile, ParseError

_STATEMENT_WRAPPERS = ("expression_statement", "Expr")
Others = Callable[[Node], Sequence[Node]]  # gives the other readings of a node


@dataclass(frozen=True)
class Match:
    """One way in which a pattern matches. `bound` gives the nodes of each placeholder."""

    bound: dict[str, list[Node]]
    counterpart: dict[Node, Node]  # for each node of the pattern, other than a `$$`, the node that it matched
    others: Others | None = None  # if set, a node may match in any of its readings


class Pattern:
    """The parsed pattern or replacement of a rule."""

    def __init__(self, code: str, language: type[ParsedFile]) -> None:
        self.source, self.nodes = language.fragment(code.replace("$$", MANY).replace("$", ONE))
        leaves = [node for top in self.nodes for node in top.walk() if node.token is not None]
        names = [name for node in leaves if (name := placeholder(node))]
        self.names = set(names)
        self.repeats_a_name = any(names.count(name) > 1 for name in self.names - {"_"})
        self.has_choices = sum(map(is_variadic, leaves)) > 1  # it can match one node in several ways
        # What a node must have for a match to start at it: this kind, unless it is "", and these tokens.
        self.kind, self.bits = "", 0
        self.name = (
            placeholder(self.nodes[0]) if len(self.nodes) == 1 else None
        )  # if it is only a placeholder
        for first in self.nodes[:1]:
            self.kind = first.kind if first.token is None and placeholder(first) is None else ""
            for node in first.walk():
                self.bits |= token_bit(node.token) if placeholder(node) is None else 0
        if any(placeholder(node) == "" for top in self.nodes for node in top.walk()):
            raise ParseError("a `$` needs a name after it")

    @functools.cached_property
    def is_statements(self) -> bool:
        return all(map(self.source.is_statement, self.nodes))

    def matches(
        self,
        source: ParsedFile,
        node: Node,
        known: dict[str, list[Node]] | None = None,
        others: Others | None = None,
    ) -> Iterator[Match]:
        """Yields each way in which the pattern matches the code that starts at `node`."""
        if self.kind not in ("", node.kind) and not (others and others(node)):
            return  # most nodes end here, before anything is allocated
        run = [node]
        if len(self.nodes) > 1 and node.parent is not None:
            siblings = node.parent.children
            following = siblings[siblings.index(node) :][: len(self.nodes)]
            run = [other for other in following if other.role == node.role]
        if source.is_statement(node) == self.is_statements and not any(part.broken for part in run):
            yield from _match_list(source, self.nodes, run, Match(known or {}, {}, others), any_role=True)


@functools.lru_cache(maxsize=2**16)
def placeholder(node: Node) -> str | None:
    """The name of a `$` or `$$` placeholder, or None if the node is not one."""
    if node.kind in _STATEMENT_WRAPPERS and len(node.children) == 1:
        node = node.children[0]
    token = node.token or ""
    return token.removeprefix(ONE).removeprefix(MANY) if token.startswith((ONE, MANY)) else None


@functools.lru_cache(maxsize=2**14)
def token_bit(token: str | None) -> int:
    return 0 if token is None else 1 << zlib.crc32(token.encode(errors="replace")) % 512


@functools.lru_cache(maxsize=2**16)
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
        yield Match({**match.bound, name: nodes}, match.counterpart, match.others)


def _match(source: ParsedFile, pattern: Node, node: Node, match: Match) -> Iterator[Match]:
    name = placeholder(pattern)
    for reading in (node, *match.others(node)) if name is None and match.others else (node,):
        differs = pattern.token != reading.token or (pattern.token is None and pattern.kind != reading.kind)
        if name is None and differs:
            continue
        found = Match(match.bound, {**match.counterpart, pattern: reading}, match.others)
        if name is None:
            # The parts of another reading have the roles of their places in the file.
            yield from _match_list(source, pattern.children, reading.children, found, bool(reading.render))
        elif source.is_statement(node) == (pattern.kind in _STATEMENT_WRAPPERS) and node.kind[:3] != "Arg":
            yield from _bind(found, name, [node])


def _match_list(
    source: ParsedFile, patterns: list[Node], nodes: list[Node], match: Match, any_role: bool = False
) -> Iterator[Match]:
    if not patterns:
        if not nodes:
            yield match
    elif is_variadic(patterns[0]):
        # If no other `$$` follows, the rest of the pattern fixes how many nodes this one takes.
        fewest = 0 if any(map(is_variadic, patterns[1:])) else max(0, len(nodes) - len(patterns) + 1)
        for count in range(fewest, len(nodes) + 1):
            for partial in _bind(match, placeholder(patterns[0]) or "", nodes[:count]):
                yield from _match_list(source, patterns[1:], nodes[count:], partial, any_role)
    elif nodes and (any_role or patterns[0].role == nodes[0].role):
        for partial in _match(source, patterns[0], nodes[0], match):
            yield from _match_list(source, patterns[1:], nodes[1:], partial, any_role)
