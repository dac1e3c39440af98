"""A rule, and how one of its forms is applied to a source."""

import collections
import fnmatch
import functools
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from mutkern.mutate.moves import moved
from mutkern.mutate.names import counterpart, similar_name
from mutkern.mutate.operations import operations_of
from mutkern.mutate.pattern import Match, Others, Pattern, same_code
from mutkern.mutate.readings import readings_of
from mutkern.mutate.rewrite import Edit, Rewriter, splice
from mutkern.mutate.tree import OPERATION_FACTS, SITE, Node, ParsedFile, all_hold, compact, definition
from mutkern.ptx.extract import reachable

# Tests that are too expensive for every mutant, so a rule must ask for one. The last two need a GPU.
NEEDS = ("tuning", "long-inputs", "large-offsets", "second-stream")
TUNING, LONG_INPUTS, LARGE_OFFSETS, SECOND_STREAM = NEEDS
HOST_CODE = "host-code"  # a policy: the project's own build compiles the file, so its launch code may change
SIMILAR = "SIMILAR"  # in a replacement, the variable whose name is most like $NAME
COUNTERPART = "COUNTERPART"  # in a replacement, the variable that is to $NAME as `col` is to `row`
TUNED = "TUNED"  # in a replacement, each other value of the tunable constant $NAME
OTHER_NAMES = {SIMILAR: similar_name, COUNTERPART: counterpart}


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
    unlike: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    together: tuple[str, ...] | None = None  # sites of one function that agree in these are edited at once
    move: str = ""  # where the matched statement goes, instead of being replaced
    edition: int = 1  # a later edition only adds mutants

    def sites(
        self, source: ParsedFile, context: Context, loosely: bool = False, skip: Container[Node] = ()
    ) -> Iterator[Site]:
        """Yields every place in a file where the pattern matches and the conditions hold.

        `loosely` also matches other spellings of the code, and guesses types from names.
        """
        if not all_hold(self.policy, context.policy):
            return
        groups = collections.defaultdict[object, list[tuple[Node, list[Edit]]]](list)
        for node, match, given in self._accepted(source, context, loosely, skip):
            if self.move:
                if edits := moved(source, node, self.move):
                    yield Site(node, splice(source.text, edits))
                continue
            edits = Rewriter(source, match, self.replacement, given).edits(self.pattern)
            if self.together is not None:
                shared = [compact(source, match.bound[name]) for name in self.together]
                groups[source.enclosing_function(node), *shared, *map(given.get, OTHER_NAMES)].append(
                    (node, edits)
                )
            elif TUNED in given:
                name = compact(source, match.bound["NAME"])
                yield Site(node, splice(source.text, edits), name, int(given[TUNED]))
            else:
                yield Site(node, splice(source.text, edits))
        for group in groups.values():
            if len(apart := _without_overlaps([edits for _, edits in group])) > 1:
                yield Site(group[0][0], splice(source.text, [edit for edits in apart for edit in edits]))

    def _accepted(
        self, source: ParsedFile, context: Context, loosely: bool, skip: Container[Node]
    ) -> Iterator[tuple[Node, Match, dict[str, str]]]:
        """Yields each match, with the text of the placeholders that are not copied from it."""
        readings = readings_of(source)
        nodes = self._candidates(source)
        other = min(self.replacement.names & OTHER_NAMES.keys(), default=None)
        if self.pattern.name in self.defined or (self.pattern.name and other):
            nodes = [
                node for node in nodes if node.token and node.token.strip("'\"").isidentifier()
            ]  # for speed
        for node in nodes:
            matches = (
                () if node in skip else self._matches(source, node, readings.others if loosely else None)
            )
            accepted = (match for match in matches if self._accepts(source, node, match))
            # Several readings of one node would give the same mutant in several spellings.
            is_one = loosely and not self.pattern.has_choices
            for match in itertools.islice(accepted, 1 if is_one else None):
                given = {name: table[compact(source, match.bound[name])] for name, table in self.swap.items()}
                if TUNED in self.replacement.names:
                    values = context.tunable.get(compact(source, match.bound["NAME"]), ())
                    yield from ((node, match, given | {TUNED: str(value)}) for value in values)
                elif other:
                    names = OTHER_NAMES[other](source, match.bound["NAME"][0])
                    yield from ((node, match, given | {other: name}) for name in names)
                else:
                    yield node, match, given

    def _candidates(self, source: ParsedFile) -> list[Node]:
        whole = {*self.when.get(SITE, ()), *self.when.get(self.pattern.name or SITE, ())}
        if not (wanted := whole & OPERATION_FACTS.keys()):
            return readings_of(source).candidates(self.language, self.pattern)
        # An operand may lie inside `asm`, where nothing else is mutated, so its statement gives the language.
        return [
            node
            for node, facts in operations_of(source).facts.items()
            if wanted <= facts
            and source.language_of(next(filter(source.is_statement, node.path_to_root()), node))
            == self.language
        ]

    def _matches(self, source: ParsedFile, node: Node, others: Others | None) -> Iterable[Match]:
        found: Iterable[Match] = self.pattern.matches(source, node, None, others)
        for name, pattern in self.defined.items():
            found = [
                Match(more.bound, match.counterpart, others)
                for match in found
                if len(match.bound[name]) == 1 and (value := definition(source, match.bound[name][0]))
                for more in pattern.matches(source, value, match.bound, others)
            ]
        return found

    def _accepts(self, source: ParsedFile, site: Node, match: Match) -> bool:
        bound = {**match.bound, SITE: [site]}

        def occurrences(table: Mapping[str, tuple[Pattern, ...]]) -> Iterator[bool]:
            for name, patterns in table.items():
                inside = [node for top in bound[name] for node in top.walk()]
                for pattern in patterns:
                    yield any(any(pattern.matches(source, n, match.bound, match.others)) for n in inside)

        def is_like(name: str, globs: tuple[str, ...]) -> bool:
            text = compact(source, bound[name])
            return any(fnmatch.fnmatchcase(text, glob) for glob in globs)

        return (
            all(compact(source, bound[name]) in table for name, table in self.swap.items())
            and all(is_like(name, globs) for name, globs in self.like.items())
            and all(
                all_hold(wanted, _facts(source, n, wanted, match.others is not None))
                for name, wanted in self.when.items()
                for n in bound[name]
            )
            and not any(is_like(name, globs) for name, globs in self.unlike.items())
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
    general: bool = False  # it makes only the edits that no other rule makes

    @functools.cached_property
    def forms(self) -> tuple[Form, ...]:
        """The rule's patterns, parsed on first use.

        Parsing all rules takes over a second, and is not needed when the mutants are cached.
        """
        return self.read_forms()


def _without_overlaps(sites: list[list[Edit]]) -> list[list[Edit]]:
    """Leaves out each site that edits the same text as an earlier one."""
    kept: list[list[Edit]] = []
    for edits in sites:
        if not any(a < d and c < b for a, b, _ in edits for other in kept for c, d, _ in other):
            kept.append(edits)
    return kept


def _facts(source: ParsedFile, node: Node, wanted: tuple[str, ...], guess: bool) -> set[str]:
    facts = source.facts(node, guess) | operations_of(source).facts.get(node, set())
    if not any(fact.endswith("unique") for fact in wanted):  # "unique" is expensive to compute
        return facts
    alike = (other for other in source.root.walk() if other is not node and same_code(other, node))
    together = _compiled_with(source, source.function_of(node))
    repeated = any(source.function_of(other) in together for other in alike)
    return facts | (set() if repeated else {"unique"})


def _compiled_with(source: ParsedFile, function: str) -> set[str]:
    """A function, and the device functions that may be part of one kernel with it."""
    mentions = collections.defaultdict[str, set[str]](set)
    for node in source.root.walk():
        if node.token and node.token.isidentifier() and source.language_of(node) in ("cuda", "triton"):
            mentions[source.function_of(node)].add(node.token)
    kernels = (reachable({caller}, mentions) for caller in mentions if caller)
    return {function}.union(*(names for names in kernels if function in names))
