"""Reads the nodes of a file in their other spellings, so that a rule need be written in only one."""

import collections
import fnmatch
import functools

from mutkern.mutate.pattern import Match, Pattern, placeholder, same_code, token_bit
from mutkern.mutate.rewrite import Rewriter
from mutkern.mutate.spellings import SPELLINGS, Spelling
from mutkern.mutate.tree import SITE, Node, ParsedFile, all_hold, compact

_MOST_READINGS = 8  # of one node. One spelling may follow another
_MODULES = ("tl", "triton", "torch")  # that a reading may name only if the file does


class Readings:
    """An index of one file: its nodes by language and kind, and the other readings of each."""

    def __init__(self, source: ParsedFile) -> None:
        self._source, self._names = source, set(source.root.tokens())
        self._others: dict[Node, list[Node]] = {}
        self._bits: dict[Node, int] = {}
        self._index = collections.defaultdict[tuple[str | None, str], list[Node]](list)
        nodes = [(node, source.language_of(node)) for node in source.root.walk()]
        for node, language in reversed(nodes):  # children first
            self._bits[node] = self._bits_of(node)
            if language and not node.broken and (others := self._read(node, language)):
                self._others[node] = others
                for other in others:
                    self._bits[node] |= self._bits_of(other)
        for node, language in nodes:
            for kind in {"", node.kind, *(other.kind for other in self.others(node))}:
                self._index[language, kind].append(node)

    def others(self, node: Node) -> list[Node]:
        return self._others.get(node, [])

    def candidates(self, language: str, pattern: Pattern) -> list[Node]:
        """The nodes at which a pattern may match, in the order of the file."""
        bits = pattern.bits
        return [node for node in self._index[language, pattern.kind] if self._bits[node] & bits == bits]

    def _bits_of(self, node: Node) -> int:
        """A Bloom filter of the tokens in a node, in any reading. It rules out most matches at once."""
        if node in self._bits:
            return self._bits[node]
        return functools.reduce(int.__or__, map(self._bits_of, node.children), token_bit(node.token))

    def _read(self, node: Node, language: str) -> list[Node]:
        found, table = [node], _table(language, type(self._source))
        for reading in found:
            bits = self._bits_of(reading)
            for spelling, written in table.get(reading.kind if reading.token is None else "", ()):
                if written.bits & bits != written.bits or len(found) > _MOST_READINGS:
                    continue
                for match in written.matches(self._source, reading):
                    if self._accepts(spelling, node, match):
                        read = _parse(spelling.read, type(self._source))
                        (other,) = self._build(read.nodes[0], node, Rewriter(self._source, match, read, {}))
                        other.stands_for, other.role, other.parent = node, node.role, node.parent
                        other.is_merged = reading.is_merged or written.repeats_a_name
                        if not any(same_code(other, earlier) for earlier in found):
                            found.append(other)
        return found[1:]

    def _accepts(self, spelling: Spelling, node: Node, match: Match) -> bool:
        bound, source = {**match.bound, SITE: [node]}, self._source
        if any(f"{module}." in spelling.read and module not in self._names for module in _MODULES):
            return False
        return all(
            any(fnmatch.fnmatchcase(compact(source, bound[name]), glob) for glob in globs)
            for name, globs in spelling.like.items()
        ) and all(
            all_hold(wanted, source.facts(part, guess=True))
            for name, wanted in spelling.when.items()
            for part in bound[name]
        )

    def _build(self, template: Node, node: Node, rewriter: Rewriter) -> list[Node]:
        """Fills a template with the matched nodes. These keep their parents, and so their facts."""
        if (name := placeholder(template)) is not None:
            return rewriter.match.bound[name]
        built = Node(template.kind, node.start, node.end, template.token, role=template.role)
        built.children = [part for child in template.children for part in self._build(child, node, rewriter)]
        built.render = functools.partial(rewriter.render, template)
        return [built]


_parse = functools.cache(Pattern)


@functools.cache
def _table(language: str, parser: type[ParsedFile]) -> dict[str, list[tuple[Spelling, Pattern]]]:
    """The spellings of a language, by the kind of node that they start with."""
    table = collections.defaultdict(list)
    for spelling in SPELLINGS[language]():
        written = _parse(spelling.written, parser)
        table[written.kind].append((spelling, written))
    return dict(table)


readings_of = functools.lru_cache(maxsize=4)(Readings)
