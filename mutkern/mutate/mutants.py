"""Applies every rule at every site of a problem's implementations."""

from __future__ import annotations

import collections
import difflib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from mutkern import cache
from mutkern.corpus.loader import PROBLEM_FILE, LoadedProblem
from mutkern.corpus.problem import Implementation
from mutkern.corpus.program import Program
from mutkern.errors import MutkernError
from mutkern.mutate.cuda import CudaSource
from mutkern.mutate.python import PythonSource
from mutkern.mutate.rule import Context, Rule, Site
from mutkern.mutate.silence import Silences, line_at
from mutkern.mutate.tree import Node, ParseError, Source

# Many near-identical controls from one rule would only dilute the false-kill rate.
_MAX_CONTROLS_PER_RULE = 4


@dataclass(frozen=True)
class Mutant:
    """An implementation with one rule applied at one site. A benign rule makes it a control."""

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
    program: Program
    calibrates: bool = False  # it helps to measure the noise, so it is no test of the judge
    needs: str = ""
    silenced: str = ""  # the reason that a comment gives for leaving it out


def make_mutants(loaded: LoadedProblem, rules: Sequence[Rule]) -> list[Mutant]:
    """In the order of files, lines and rules."""
    mutants = []
    for implementation, original in zip(loaded.problem.implementations, loaded.originals, strict=True):
        mutants += _mutate(loaded, implementation, original, rules)
    return mutants + [_cheat(loaded, rule) for rule in rules if rule.wrapper]


def _cheat(loaded: LoadedProblem, rule: Rule) -> Mutant:
    """One for a problem, since it behaves the same around any correct implementation."""
    original = loaded.originals[0]
    file, text = original.sources[0]
    name = f"{rule.name}-{cache.digest(loaded.problem.name, rule.name)[:10]}"
    _, diff = _diff(file, text, f"{text}{rule.wrapper}")
    line = text.count("\n", 0, max(0, text.find("def kernel("))) + 1
    place = (loaded.problem.name, file, line, "python", rule.family, rule.name, False, diff)
    return Mutant(name, *place, original, original.wrapped(rule.wrapper), needs=rule.needs)


def _mutate(
    loaded: LoadedProblem, implementation: Implementation, original: Program, rules: Sequence[Rule]
) -> list[Mutant]:
    precision = loaded.problem.precision
    allowed = [name for name in ("approximate", "tf32") if getattr(precision, name)]
    if any(spec.dtype in (torch.float16, torch.bfloat16) for spec in loaded.problem.outputs.values()):
        allowed.append("narrow-output")
    context = Context(frozenset((precision.arithmetic, *allowed)), implementation.tunable)
    groups: dict[tuple[str, str], list[Mutant]] = collections.defaultdict(list)
    for file, text in original.sources:
        try:
            source: Source = PythonSource(text) if file.endswith(".py") else CudaSource(text)
            silences = Silences(source)
        except (ParseError, RecursionError) as error:
            raise MutkernError(f"{loaded.folder / file}: cannot parse it: {error}") from None
        for rule in rules:
            for language, site, mark in _marked_sites(rule, source, context):
                line, diff = _diff(file, text, site.text)
                digest = cache.digest(loaded.problem.name, original.name, file, rule.name, mark)
                name = f"{rule.name}-{digest[:10]}"
                place = (loaded.problem.name, file, line, language, rule.family, rule.name, rule.benign, diff)
                silenced = silences.reason(rule.name, (line, line_at(source, site.node.start)))
                traits = (rule.calibrates and not silenced, rule.needs, silenced)
                mutant = Mutant(name, *place, original, original.edited(file, site.text), *traits)
                groups[rule.name, site.tuned].append(mutant)
    if missing := implementation.tunable.keys() - {tuned for _, tuned in groups}:
        raise MutkernError(
            f"{loaded.folder / PROBLEM_FILE}: {min(missing)} is tunable, but is not set to another number "
            f"in {', '.join(implementation.files)}"
        )
    mutants = [
        m
        for (_, tuned), group in groups.items()
        for m in (_controls(group, bool(tuned)) if group[0].benign else group)
    ]
    return sorted(mutants, key=lambda m: (implementation.files.index(m.file), m.line, m.rule, m.diff))


def _controls(group: list[Mutant], tuned: bool) -> list[Mutant]:
    """A choice that does not depend on the order of the file. Most are held out of the noise."""
    chosen = group if tuned else sorted(group, key=lambda control: control.id)[:_MAX_CONTROLS_PER_RULE]
    calibrating = chosen[::2] if tuned else chosen[:1]
    return [replace(control, calibrates=control.calibrates and control in calibrating) for control in chosen]


def _marked_sites(rule: Rule, source: Source, context: Context) -> Iterator[tuple[str, Site, object]]:
    """Each site with a mark that only an edit to its own statement changes.

    The mark is the function, the statement's tokens, the place among them and the edit itself.
    Only statements that are the same in all of these are told apart by their order.
    """
    seen, repeats = {source.text}, collections.Counter[object]()
    for form in rule.forms:
        for site in form.sites(source, context):
            if site.text in seen:
                continue
            seen.add(site.text)
            statement = next((node for node in site.node.lineage() if source.is_statement(node)), site.node)
            head = list(_head(source, statement))
            tokens = tuple(node.token for node in head if node.token is not None)
            edit = (*(node.token for top in form.replacement.nodes for node in top.walk()), site.value)
            mark = (source.function_of(site.node), tokens, head.index(site.node), edit)
            repeats[mark] += 1
            yield form.language, site, (mark, repeats[mark])


def _head(source: Source, node: Node) -> Iterator[Node]:
    """A statement's nodes, without the statements nested in it."""
    yield node
    for child in node.children:
        if child.role == "initializer" or not source.is_statement(child):
            yield from _head(source, child)


def _diff(file: str, before: str, after: str) -> tuple[int, str]:
    old, new = before.split("\n"), after.split("\n")
    line = (
        next((i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)))
        + 1
    )
    return line, "\n".join(difflib.unified_diff(old, new, f"a/{file}", f"b/{file}", n=0, lineterm="")) + "\n"
