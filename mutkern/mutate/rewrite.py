"""Writes a replacement into the source, touching only the parts in which it differs from the pattern."""

import bisect
import re
from collections.abc import Callable, Iterator, Mapping

from mutkern.mutate.pattern import Match, Pattern, is_variadic, placeholder
from mutkern.mutate.tree import ATOMIC, Node, ParsedFile, code_of, indent_at

Edit = tuple[int, int, str]


_AFTER_ARGUMENT = re.compile(r"[ \t]*(,?)[ \t]*(\n?)")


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


def _dropped_argument(old: Node, new: Node) -> Node | None:
    """The keyword argument, if `$F($$A, key=$V, $$B)` becomes `$F($$A, $$B)`."""
    parts = old.children
    if len(parts) == 4 and is_variadic(parts[1]) and parts[2].kind == "Arg" and is_variadic(parts[3]):
        rest = [part.tokens() for part in (*parts[:2], parts[3])]
        return parts[2] if rest == [part.tokens() for part in new.children] else None
    return None


class Rewriter:
    """Applies a replacement at one match.

    `given` holds the placeholders whose text is supplied by the caller instead of copied from the match.
    """

    def __init__(
        self, source: ParsedFile, match: Match, replacement: Pattern, given: Mapping[str, str]
    ) -> None:
        self.source, self.match, self.replacement, self.given = source, match, replacement, given

    def edits(self, pattern: Pattern) -> list[Edit]:
        old, new = pattern.nodes, self.replacement.nodes
        if not len(old) == len(new) == 1:
            return [self._replace([self._place(node) for node in old], new)]
        return [
            self._remove(self._place(a)) if b is None else self._replace([self._place(a)], [b])
            for a, b in self._differences(pattern.source, old[0], new[0])
        ]

    def _place(self, old: Node) -> Node:
        node = self.match.counterpart[old]
        return node.stands_for or node

    def _differences(self, pattern: ParsedFile, old: Node, new: Node) -> Iterator[tuple[Node, Node | None]]:
        """Yields the smallest parts of the pattern that change, each with what it becomes."""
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
        parts: list[tuple[Node, Node | None]] = [(old, new)]
        if parallel:
            pairs = zip(old.children, new.children, strict=True)
            parts = [part for a, b in pairs for part in self._differences(pattern, a, b)]
        elif (dropped := _dropped_argument(old, new)) is not None:
            parts = [(dropped, None)]
        # A part that is not in the file cannot be edited alone, so the whole reading is written out.
        reading = self.match.counterpart[old]
        is_whole = reading.stands_for and any(reading.is_merged or self._place(a).render for a, _ in parts)
        yield from [(old, new)] if is_whole else parts

    def _remove(self, argument: Node) -> Edit:
        """Takes a keyword argument out with its comma, and leaves the layout of the others alone."""
        text, start = self.source.text, argument.start
        after = _AFTER_ARGUMENT.match(text, argument.end)
        assert after is not None
        if (indent := indent_at(text, start)) is not None:
            return (start - len(indent), after.end(), "") if after[2] else (start, after.end(), "")
        if not after[1] or after[2]:
            start = len(text[:start].rstrip(" " if after[1] else ", "))
        return start, after.start(2), ""

    def _replace(self, places: list[Node], new: list[Node]) -> Edit:
        source, start, end = self.source, places[0].start, places[-1].end
        names = {placeholder(node) for top in new for node in top.walk()} - self.given.keys()
        kept = [node for name in names if name for node in self.match.bound[name] if not node.render]
        lost_comments = [
            source.text[a:b]
            for a, b in source.comments
            if start <= a < end and not any(node.start <= a < node.end for node in kept)
        ]
        if source.is_statement(places[0]) or places[0].kind == "IndentedBlock":
            return (
                start,
                end,
                source.as_statements(places[0], [self.render(node) for node in new], lost_comments),
            )
        text = self.render(new[0])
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
        spans_lines = "\n" in code_of(self.source, bound)
        return -1 if spans_lines and not self.source.is_statement(bound) else self.source.precedence(bound)

    def _text_of(self, name: str) -> str:
        if name in self.given:
            return self.given[name]
        nodes = self.match.bound[name]
        separator = " " if nodes and self.source.is_statement(nodes[0]) else ", "
        return separator.join(code_of(self.source, node) for node in nodes)

    def render(self, top: Node) -> str:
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
