"""Applies every rule at every site of a problem's implementations."""

import collections
import contextlib
import difflib
import functools
import itertools
import json
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from importlib import metadata
from typing import Any, NamedTuple, TypeVar

import torch

from mutkern import cache
from mutkern.corpus.loader import PROBLEM_FILE, LoadedProblem
from mutkern.corpus.problem import Implementation, Problem
from mutkern.corpus.program import Program
from mutkern.errors import MachineError, MutkernError
from mutkern.mutate.collectives import collectives_of
from mutkern.mutate.cpp import CppSource
from mutkern.mutate.cuda import CudaSource, outside_macro_blocks
from mutkern.mutate.cuda_parts import may_edit
from mutkern.mutate.embedded import embedded_cuda
from mutkern.mutate.gluon import as_gluon, as_triton
from mutkern.mutate.python import PythonSource
from mutkern.mutate.rewrite import Edit, narrowest_edit, splice
from mutkern.mutate.rule import HOST_CODE, SECOND_STREAM, TUNING, Context, Form, Rule, Site
from mutkern.mutate.skip_comments import SkipComments
from mutkern.mutate.tree import MAX_NESTING, MAX_SOURCE_BYTES, Node, ParsedFile, ParseError, line_at

# Many near-identical controls from one rule would only dilute the false-kill rate.
_MAX_CONTROLS_PER_RULE = 4
_FRAMES_PER_LEVEL = 20
_TUNING_RESETS = re.compile("reset_to_zero|restore_value|pre_hook|post_hook")
_REPEATED_FIELDS = ("problem", "file", "language", "family", "rule", "function")
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Mutant:
    """An implementation with one rule applied at one site. If the rule is benign, it is a control."""

    id: str
    problem: str
    file: str
    line: int
    language: str
    family: str
    rule: str
    benign: bool
    diff: str  # unified, without context
    original: Program
    edit: Edit  # a copy of the whole file for each mutant would use too much memory
    calibrates: bool = False  # it helps to measure the noise, so it cannot test the judge
    needs: str = ""
    silenced: str = ""  # the reason that a comment gives for leaving it out
    function: str = ""
    cheat: str = ""  # code that wraps the kernel, instead of an edit
    edition: int = 1  # of the form that made it

    @property
    def program(self) -> Program:
        if self.cheat:
            program = self.original.wrapped(self.cheat)
        else:
            text = splice(dict(self.original.sources)[self.file], [self.edit])
            program = self.original.edited(
                self.file, text, may_race=self.family == "sync" and not self.benign
            )
        return replace(program, adds_stream=self.needs == SECOND_STREAM)

    @property
    def lines(self) -> range:
        """The lines of the original that the edit touches."""
        text, (start, end, _) = dict(self.original.sources)[self.file], self.edit
        return range(self.line, self.line + text.count("\n", start, end) + 1)

    @property
    def drops_tuning_reset(self) -> bool:
        """Whether the edit can only show in the autotuner's trial runs, which are otherwise left out."""
        signs = [line[0] for line in self.diff.splitlines() for _ in _TUNING_RESETS.findall(line)]
        return signs.count("-") > signs.count("+")

    @property
    def edits_tuning(self) -> bool:
        """Whether the edit can only show if the autotuner chooses again, whatever the original chose."""
        return self.needs == TUNING

    @property
    def races_the_recorder(self) -> bool:
        """Whether recording the outputs would change the result.

        Copying them takes time, which would decide a race between streams.
        """
        return self.needs == SECOND_STREAM


def make_mutants(loaded: LoadedProblem, rules: Sequence[Rule]) -> list[Mutant]:
    """All mutants and controls of a problem, ordered by file and line. Cheats come last."""
    mutants, name = [], loaded.problem.name
    for implementation, original in zip(loaded.problem.implementations, loaded.originals, strict=True):
        mutants += mutate(loaded.benchmark or name, original, _context(loaded.problem, implementation), rules)
    if loaded.benchmark:  # an id must not depend on which other solutions are audited
        mutants = [replace(mutant, problem=name) for mutant in mutants]
    return mutants + [_cheat(loaded, rule) for rule in rules if rule.wrapper]


def are_cached(loaded: LoadedProblem, rules: Sequence[Rule]) -> bool:
    """Whether `make_mutants` would find all its results in the cache."""
    problem, pairs = loaded.problem, zip(loaded.problem.implementations, loaded.originals, strict=True)
    name = loaded.benchmark or problem.name
    keys = (_key(name, original, _context(problem, item), rules) for item, original in pairs)
    return all(cache.get("mutants", key) is not None for key in keys)


def _cheat(loaded: LoadedProblem, rule: Rule) -> Mutant:
    """Makes the one mutant of a cheat rule. A cheat behaves the same around any correct implementation."""
    original = loaded.originals[0]
    file, text = original.sources[original.is_solution]
    name = f"{rule.name}-{cache.digest(loaded.problem.name, rule.name)[:10]}"
    _, diff = _diff(file, text, f"{text}{rule.wrapper}")
    line = line_at(text, max(0, text.find("class ModelNew" if original.is_solution else "def kernel(")))
    place = {"problem": loaded.problem.name, "file": file, "line": line, "language": "python"}
    return _mutant(rule, id=name, **place, diff=diff, original=original, edit=(0, 0, ""))


def _mutant(rule: Rule, **fields: Any) -> Mutant:
    """Makes a mutant from these fields and the ones that it takes from its rule."""
    kind: dict[str, Any] = {"family": rule.family, "benign": rule.benign, "needs": rule.needs}
    calibrates = rule.calibrates and not fields.get("silenced")
    return Mutant(rule=rule.name, cheat=rule.wrapper, calibrates=calibrates, **kind, **fields)


def _context(problem: Problem, implementation: Implementation) -> Context:
    allowed = [name for name in ("approximate", "tf32") if getattr(problem.precision, name)]
    outputs = (problem.form(choices).outputs.values() for choices in problem.combinations)
    if all(any(spec.dtype in (torch.float16, torch.bfloat16) for spec in specs) for specs in outputs):
        allowed.append("narrow-output")
    return Context(frozenset((problem.precision.arithmetic, *allowed)), implementation.tunable)


def mutate(problem: str, original: Program, context: Context, rules: Sequence[Rule]) -> list[Mutant]:
    """Applies the rules to one implementation, or takes the result from the cache."""
    for file, text in original.sources:
        if (size := len(text.encode())) > MAX_SOURCE_BYTES:
            limit = f"the limit for a file to mutate is {MAX_SOURCE_BYTES:,}"
            raise MutkernError(f"{original.folder / file}: it has {size:,} bytes, and {limit}")
    if (data := cache.get("mutants", key := _key(problem, original, context, rules))) is not None:
        items = json.loads(data, object_hook=_interned)
        return [Mutant(**item | {"original": original, "edit": tuple(item["edit"])}) for item in items]
    with higher_recursion_limit():
        mutants = _apply(problem, original, context, rules)
    names = [field.name for field in fields(Mutant) if field.name != "original"]
    with contextlib.suppress(MachineError):  # mutants can be listed even if the cache is not writable
        cache.put("mutants", key, json.dumps([{n: getattr(m, n) for n in names} for m in mutants]).encode())
    return mutants


def _interned(item: dict[str, Any]) -> dict[str, Any]:
    """Thousands of mutants repeat the same few names."""
    return item | {name: sys.intern(item[name]) for name in _REPEATED_FIELDS}


def _key(problem: str, original: Program, context: Context, rules: Sequence[Rule]) -> str:
    digests = [rule.digest for rule in rules]
    given = (problem, original.sources, sorted(context.policy), context.tunable, digests)
    return cache.digest(_engine_version(), given)


@functools.cache
def _engine_version() -> str:
    return cache.digest(
        cache.code_version("mutate"), [*map(metadata.version, ("libcst", "tree-sitter-cuda"))]
    )


@contextlib.contextmanager
def higher_recursion_limit() -> Iterator[None]:
    usual = sys.getrecursionlimit()
    sys.setrecursionlimit(usual + _FRAMES_PER_LEVEL * MAX_NESTING)
    try:
        yield
    finally:
        sys.setrecursionlimit(usual)


def _apply(problem: str, original: Program, context: Context, rules: Sequence[Rule]) -> list[Mutant]:
    files = [file for file, _ in original.sources]
    groups: dict[tuple[str, str], list[Mutant]] = collections.defaultdict(list)
    reserves: set[str] = set()  # the ids from later passes, which never take the place of earlier ones
    for file, text in original.sources:
        try:
            parts = [(part, SkipComments(part.source)) for part in _parts(file, text, context)]
        except (ParseError, RecursionError) as error:
            raise MutkernError(f"{original.folder / file}: cannot parse it: {error}") from None
        repeats, makers = collections.Counter[object](), collections.defaultdict[Edit, set[str]](set)
        matched = collections.defaultdict[tuple[str, int], set[Node]](set)
        for rule, edition, ((source, whole, is_second), skips), loosely in _passes(rules, parts):
            forms = [form for form in rule.forms if form.edition == edition]
            only_adds = loosely or rule.general or edition > 1
            sites = _keyed_sites(forms, source, context, loosely, matched[rule.name, edition])
            for language, site, site_key in sites:
                edit = narrowest_edit(text, edited := whole(site.text))
                if edited == text or rule.name in makers[edit] or (makers[edit] and only_adds):
                    continue
                makers[edit].add(rule.name)
                repeats[rule.name, site_key] += 1
                occurrence = (site_key, repeats[rule.name, site_key])
                name = f"{rule.name}-{cache.digest(problem, original.name, file, rule.name, occurrence)[:10]}"
                own_edit = narrowest_edit(source.text, site.text)
                if language == "cuda" and not collectives_of(source).allow(own_edit):
                    continue
                line, diff = _diff(file, text, edited)
                starts = (own_edit[0], site.node.start)
                silenced = skips.reason(rule.name, [line_at(source.text, start) for start in starts])
                place = {"problem": problem, "file": file, "line": line, "language": language}
                change = {"diff": diff, "original": original, "edit": edit, "edition": edition}
                function = source.function_of(outside_macro_blocks(site.node))
                mutant = _mutant(rule, id=name, **place, **change, silenced=silenced, function=function)
                groups[rule.name, site.tuned].append(mutant)
                reserves.update([name] * (is_second or only_adds))
    if missing := context.tunable.keys() - {tuned for _, tuned in groups}:
        raise MutkernError(
            f"{original.folder / PROBLEM_FILE}: {min(missing)} is tunable, but is not set to another number "
            f"in {', '.join(files)}"
        )
    mutants = [
        m for (_, tuned), group in groups.items() for m in _choose_controls(group, bool(tuned), reserves)
    ]
    return sorted(
        mutants, key=lambda m: (files.index(m.file), m.line, m.edition, m.id in reserves, m.rule, m.diff)
    )


def _passes(rules: Sequence[Rule], parts: Sequence[T]) -> Iterator[tuple[Rule, int, T, bool]]:
    """Yields each rule with each part of a file, first to match it as it is written and then loosely.

    A later pass only adds mutants, so a general rule or a new edition changes no id. A control must be
    correct, so it never rests on a guess.
    """
    editions = sorted({form.edition for rule in rules for form in rule.forms})
    for edition, is_general, loosely in itertools.product(editions, (False, True), (False, True)):
        for part, rule in itertools.product(parts, rules):
            if rule.general == is_general and not (loosely and rule.benign):
                yield rule, edition, part, loosely


class _Part(NamedTuple):
    source: ParsedFile
    whole: Callable[[str], str]  # turns its edited text into the text of the whole file
    is_second: bool = False  # it is the same code as an earlier part, parsed in another way


def _parts(file: str, text: str, context: Context) -> Iterator[_Part]:
    """Yields a parsed file and any CUDA strings in it.

    CUDA with parse errors is parsed again without its macros. That only adds mutants: ids come from the
    syntax tree, so those of the first parse must not depend on which macros are recognised.
    """
    cuda: list[tuple[str, Callable[[str], str]]] = [(text, str)]
    if file.endswith(".py"):
        python, renamed = PythonSource(text), as_triton(text)
        yield _Part(python, functools.partial(as_gluon, text, text) if renamed else str)
        if renamed:
            yield _Part(PythonSource(renamed), functools.partial(as_gluon, text, renamed), is_second=True)
        cuda = [(string.code, string.with_code) for string in embedded_cuda(python)]
    yield from (parts := [_Part(CudaSource(code), whole) for code, whole in cuda])
    for source, whole, _ in parts:
        if source.root.broken:
            yield _Part(CudaSource(source.text, hide_macros=True), whole, is_second=True)
    if HOST_CODE in context.policy and not file.endswith(".py"):
        yield _Part(CppSource(text), str)


def _choose_controls(group: list[Mutant], tuned: bool, reserves: set[str]) -> list[Mutant]:
    """Keeps a few of one benign rule's variants, and all of another rule's.

    The choice does not depend on their order in the file. Only some controls help to measure the noise, so
    that the others can test the judge. The ids in `reserves` are chosen last.
    """
    if not group[0].benign:
        return group
    ranked = sorted(group, key=lambda control: (control.edition, control.id in reserves, control.id))
    chosen = group if tuned else ranked[:_MAX_CONTROLS_PER_RULE]
    calibrating = chosen[::2] if tuned else chosen[:1]
    return [replace(control, calibrates=control.calibrates and control in calibrating) for control in chosen]


def _keyed_sites(
    forms: Sequence[Form], source: ParsedFile, context: Context, loosely: bool, matched: set[Node]
) -> Iterator[tuple[str, Site, object]]:
    """Yields each site of a rule with its language and a key, from which the mutant's id is made.

    The key consists of the function, the statement's tokens, the position among them and the edit itself. So
    an id changes only when its own statement does. Sites with equal keys are numbered in order.

    `matched` collects the nodes that the rule matches as they are written. Those are not matched loosely.
    """
    seen = {source.text}
    is_built = HOST_CODE in context.policy
    for form in forms:
        is_joint = form.together is not None
        if is_joint and not loosely:
            continue
        for site in form.sites(source, context, loosely, matched if loosely and not is_joint else ()):
            if not loosely:
                matched.add(site.node)
            if site.text in seen or (
                type(source) is CudaSource and not may_edit(source, site.node, is_built)
            ):
                continue
            seen.add(site.text)
            statement = next(filter(source.is_statement, site.node.path_to_root()), site.node)
            head = list(_head(source, statement))
            tokens = tuple(node.token for node in head if node.token is not None)
            position = next(head.index(node) for node in site.node.path_to_root() if node in head)
            edit = (*(node.token for top in form.replacement.nodes for node in top.walk()), site.value)
            edit += ("together",) * is_joint + (form.move,) * bool(form.move)
            yield form.language, site, (source.function_of(site.node), tokens, position, edit)


def _head(source: ParsedFile, node: Node) -> Iterator[Node]:
    """A statement's nodes, without the statements nested in it."""
    yield node
    for child in node.children:
        if child.role == "initializer" or not source.is_statement(child):
            yield from _head(source, child)


def _diff(file: str, before: str, after: str) -> tuple[int, str]:
    """Returns the first changed line and a unified diff.

    Only the lines around the edit are compared, because a long file would take quadratic time.
    """
    start, end, new = narrowest_edit(before, after)
    first, last = before.rfind("\n", 0, start) + 1, f"{before}\n".find("\n", end)
    old_lines = before[first:last].split("\n")
    new_lines = (before[first:start] + new + before[end:last]).split("\n")
    skipped = before.count("\n", 0, first)

    def shifted(line: str) -> str:
        return re.sub(r"(?<=[-+])\d+", lambda n: str(int(n[0]) + skipped), line) if line[:2] == "@@" else line

    lines = difflib.unified_diff(old_lines, new_lines, f"a/{file}", f"b/{file}", n=0, lineterm="")
    return skipped + 1, "\n".join(map(shifted, lines)) + "\n"
