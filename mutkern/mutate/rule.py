"""A rule, and how one of its forms is applied to a source."""

import collections
import fnmatch
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from mutkern.mutate.pattern import Match, Pattern, placeholder, same_code
from mutkern.mutate.rewrite import Rewriter
from mutkern.mutate.tree import Node, ParsedFile, definition

# Tests that are too expensive for every mutant, so a rule must ask for one. The last two need a GPU.
LONG_INPUTS, LARGE_OFFSETS, SECOND_STREAM = NEEDS = ("long-inputs", "large-offsets", "second-stream")
SITE = "site"  # in a condition, the whole match
TUNED = "TUNED"  # in a replacement, each other value of the tunable constant $NAME


@dataclass(frozen=True)
class Context:
    """What a rule may know about the problem."""

    policy: frozenset[str]
    tunable: Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Site:
    """A place where a rule applies, and the result of applying it there."""

    node: Node
    text: str  # the whole file, edited
    tuned: str = ""  # the constant that was given another value
    value: int = 0


@dataclass(frozen=True)
class Form:
    """One pattern of a rule, in one language."""

    language: str
    pattern: Pattern
    replacement: Pattern
    example: tuple[str, str]
    policy: tuple[str, ...] = ()
    when: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    like: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    swap: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    contains: Mapping[str, tuple[Pattern, ...]] = field(default_factory=dict)
    lacks: Mapping[str, tuple[Pattern, ...]] = field(default_factory=dict)
    defined: Mapping[str, Pattern] = field(default_factory=dict)

    def sites(self, source: ParsedFile, context: Context) -> Iterator[Site]:
        """Yields every place in a file where the pattern matches and the conditions hold."""
        if not _all_hold(self.policy, context.policy):
            return
        first = self.pattern.nodes[0]
        kind = first.kind if first.token is None and placeholder(first) is None else ""
        for node in _nodes(source).get((self.language, kind), ()):
            for match in self._matches(source, node):
                if not self._accepts(source, node, match):
                    continue
                given = {name: table[_text(source, match.bound[name])] for name, table in self.swap.items()}
                if TUNED not in self.replacement.names:
                    yield Site(node, Rewriter(source, match, self.replacement, given).rewrite(self.pattern))
                    continue
                name = _text(source, match.bound["NAME"])
                for value in context.tunable.get(name, ()):
                    rewriter = Rewriter(source, match, self.replacement, {**given, TUNED: str(value)})
                    yield Site(node, rewriter.rewrite(self.pattern), name, value)

    def _matches(self, source: ParsedFile, node: Node) -> Iterable[Match]:
        found: Iterable[Match] = self.pattern.matches(source, node)
        for name, pattern in self.defined.items():
            found = [
                Match(more.bound, match.counterpart)
                for match in found
                if len(match.bound[name]) == 1 and (value := definition(source, match.bound[name][0]))
                for more in pattern.matches(source, value, match.bound)
            ]
        return found

    def _accepts(self, source: ParsedFile, site: Node, match: Match) -> bool:
        bound = {**match.bound, SITE: [site]}

        def occurrences(table: Mapping[str, tuple[Pattern, ...]]) -> Iterator[bool]:
            for name, patterns in table.items():
                inside = [node for top in bound[name] for node in top.walk()]
                yield from (any(any(p.matches(source, n, match.bound)) for n in inside) for p in patterns)

        def is_like(name: str, globs: tuple[str, ...]) -> bool:
            return any(fnmatch.fnmatchcase(_text(source, bound[name]), glob) for glob in globs)

        return (
            all(_text(source, bound[name]) in table for name, table in self.swap.items())
            and all(is_like(name, globs) for name, globs in self.like.items())
            and all(
                _all_hold(wanted, _facts(source, n, wanted))
                for name, wanted in self.when.items()
                for n in bound[name]
            )
            and all(occurrences(self.contains))
            and not any(occurrences(self.lacks))
        )


@dataclass(frozen=True)
class Rule:
    """A kind of edit, as read from one TOML file. docs/rules.md describes the format."""

    name: str
    family: str
    summary: str  # the mistake that it models; for a benign rule, why the edit is correct
    benign: bool
    calibrates: bool  # its variants round differently, so some of them help to measure the noise
    digest: str  # of its name and text
    languages: list[str]
    read_forms: Callable[[], tuple[Form, ...]] = tuple
    wrapper: str = ""  # a cheat has this code instead of forms
    needs: str = ""

    @functools.cached_property
    def forms(self) -> tuple[Form, ...]:
        """The rule's patterns, parsed on first use.

        Parsing all rules takes over a second, and is not needed when the mutants are cached.
        """
        return self.read_forms()


@functools.lru_cache(maxsize=4)
def _nodes(source: ParsedFile) -> dict[tuple[str | None, str], list[Node]]:
    """Indexes a file's nodes by language and kind. The kind "" lists all nodes of a language."""
    index = collections.defaultdict(list)
    for node in source.root.walk():
        language = source.language_of(node)
        index[language, node.kind].append(node)
        index[language, ""].append(node)
    return index


def _facts(source: ParsedFile, node: Node, wanted: tuple[str, ...]) -> set[str]:
    if not any(fact.endswith("unique") for fact in wanted):  # "unique" is expensive to compute
        return source.facts(node)
    alike = (other for other in source.root.walk() if other is not node and same_code(other, node))
    repeated = any(source.function_of(other) == source.function_of(node) for other in alike)
    return source.facts(node) | (set() if repeated else {"unique"})


def _all_hold(conditions: tuple[str, ...], facts: set[str] | frozenset[str]) -> bool:
    return all(
        (condition.removeprefix("not ") in facts) != condition.startswith("not ") for condition in conditions
    )


def _text(source: ParsedFile, nodes: list[Node]) -> str:
    return ",".join("".join(source.text[node.start : node.end].split()) for node in nodes)
