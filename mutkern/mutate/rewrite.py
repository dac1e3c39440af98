"""Writes a replacement into the source, touching only the parts in which it differs from the pattern."""

import bisect
from collections.abc import Callable, Iterator, Mapping

from mutkern.mutate.pattern import Match, Pattern, is_variadic, placeholder
from mutkern.mutate.tree import ATOMIC, Node, ParsedFile

Edit = tuple[int, int, str]


def splice(text: str, edits: list[Edit]) -> str:
    """Applies edits that do not overlap. Each is a start, an end and the new text."""
    for start, end, new in sorted(edits, reverse=True):
        text = text[:start] + new + text[end:]
    return text


def narrowest_edit(before: str, after: str) -> Edit:
    """The shortest single edit that turns one text into the other."""

    def longest(is_same: Callable[[int], bool], most: int) -> int:
        return bisect.bisect_left(range(1, most + 1), True, key=lambda size: not is_same(size))

    shorter = min(len(before), len(after))
    head = longest(lambda size: before[:size] == after[:size], shorter)
    tail = longest(lambda size: before[-size:] == after[-size:], shorter - head)
    return head, len(before) - tail, after[head : len(after) - tail]


class Rewriter:
    """Applies a replacement at one match.

    `given` holds the placeholders whose text is supplied by the caller instead of copied from the match.
    """

    def __init__(
        self, source: ParsedFile, match: Match, replacement: Pattern, given: Mapping[str, str]
    ) -> None:
        self.source, self.match, self.replacement, self.given = source, match, replacement, given

    def rewrite(self, pattern: Pattern) -> str:
        old, new = pattern.nodes, self.replacement.nodes
        if len(old) == len(new) == 1:
            edits = list(self._differences(pattern.source, old[0], new[0]))
        else:
            edits = [self._replace([self.match.counterpart[node] for node in old], new)]
        return splice(self.source.text, edits)

    def _differences(self, pattern: ParsedFile, old: Node, new: Node) -> Iterator[Edit]:
        name = placeholder(old)
        if name is not None and name == placeholder(new) and name not in self.given:
            return
        if name is None and old.token is not None and old.token == new.token:
            return
        parallel = (
            name is None
            and placeholder(new) is None
            and old.kind == new.kind
            and 0 < len(old.children) == len(new.children)
            and pattern.precedence(old) == self.replacement.source.precedence(new)
            and all(
                a.role == b.role and (a.tokens() == b.tokens() or not (is_variadic(a) or is_variadic(b)))
                for a, b in zip(old.children, new.children, strict=True)
            )
        )
        if not parallel:
            yield self._replace([self.match.counterpart[old]], [new])
            return
        for a, b in zip(old.children, new.children, strict=True):
            yield from self._differences(pattern, a, b)

    def _replace(self, places: list[Node], new: list[Node]) -> Edit:
        source, start, end = self.source, places[0].start, places[-1].end
        names = {placeholder(node) for top in new for node in top.walk()} - self.given.keys()
        kept = [node for name in names if name for node in self.match.bound[name]]
        lost_comments = [
            source.text[a:b]
            for a, b in source.comments
            if start <= a < end and not any(node.start <= a < node.end for node in kept)
        ]
        if source.is_statement(places[0]):
            return (
                start,
                end,
                source.as_statements(places[0], [self._render(node) for node in new], lost_comments),
            )
        text = self._render(new[0])
        if self._precedence(new[0]) < source.required_precedence(places[0]):
            text = f"({text})"
        return start, end, source.with_comments(text, lost_comments) if lost_comments else text

    def _precedence(self, node: Node) -> int:
        name = placeholder(node)
        if name is None:
            return self.replacement.source.precedence(node)
        if name in self.given or is_variadic(node):
            return ATOMIC
        bound = self.match.bound[name][0]
        # Python code that spans lines may need its surrounding parentheses, which are not copied with it.
        spans_lines = "\n" in self.source.text[bound.start : bound.end]
        return -1 if spans_lines and not self.source.is_statement(bound) else self.source.precedence(bound)

    def _text_of(self, name: str) -> str:
        if name in self.given:
            return self.given[name]
        nodes = self.match.bound[name]
        separator = " " if nodes and self.source.is_statement(nodes[0]) else ", "
        return separator.join(self.source.text[node.start : node.end] for node in nodes)

    def _render(self, top: Node) -> str:
        """The replacement's own text for `top`, with its placeholders filled."""
        if (name := placeholder(top)) is not None:
            return self._text_of(name)
        template, edits = self.replacement.source, []
        for node in top.walk():
            name = placeholder(node)
            if name is None or (node.parent is not None and placeholder(node.parent) is not None):
                continue
            text, start, end = self._text_of(name), node.start, node.end
            if not text and node.parent is not None and not template.is_statement(node):
                # An empty list of arguments takes one of its commas with it.
                arguments = [other for other in node.parent.children if other.role == node.role]
                at = arguments.index(node)
                if any(self._has_text(other) for other in arguments[:at]):
                    start = template.text.rindex(",", 0, start)
                elif at + 1 < len(arguments):
                    end = arguments[at + 1].start
            elif self._precedence(node) < template.required_precedence(node):
                text = f"({text})"
            edits.append((start - top.start, end - top.start, text))
        return splice(template.text[top.start : top.end], edits)

    def _has_text(self, node: Node) -> bool:
        name = placeholder(node)
        return name is None or bool(self._text_of(name))
