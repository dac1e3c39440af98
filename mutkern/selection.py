"""Loads a corpus and its rules, and picks the mutants that a command is about."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from mutkern import cache
from mutkern.corpus.loader import LoadedProblem, load_corpus
from mutkern.errors import MutkernError
from mutkern.imported.convert import as_corpus
from mutkern.imported.settings import Imported
from mutkern.mutate.mutants import Mutant, make_mutants
from mutkern.mutate.rule import FAMILIES, Rule
from mutkern.mutate.rule_files import load_rules

PathLike = str | os.PathLike[str]
Corpus = PathLike | Imported


def as_list(values: PathLike | Iterable[PathLike]) -> list[str]:
    return [os.fspath(value) for value in ([values] if isinstance(values, str | os.PathLike) else values)]


@dataclass(frozen=True)
class Catalogue:
    root: Path
    rules: dict[str, Rule]
    problems: list[tuple[LoadedProblem, list[Mutant]]]
    assumptions: list[str]  # that were made to import it

    @classmethod
    def load(
        cls, corpus: Corpus, rule_folders: PathLike | Iterable[PathLike], attached: tuple[Path, ...] = ()
    ) -> Catalogue:
        root, assumptions = as_corpus(corpus)
        problems, rules = load_corpus(root, attached), load_rules(as_list(rule_folders))
        mutated = [(loaded, make_mutants(loaded, rules)) for loaded in problems]
        return cls(root, {rule.name: rule for rule in rules}, mutated, assumptions)

    @property
    def mutants(self) -> list[Mutant]:
        return [mutant for _, mutants in self.problems for mutant in mutants]

    def select(
        self, families: list[str], globs: list[str], sample: int | None = None, seed: int = 0
    ) -> list[Mutant]:
        return select(self.mutants, self.rules, families, globs, sample, seed)

    def by_problem(self, chosen: list[Mutant]) -> list[tuple[LoadedProblem, list[Mutant], list[Mutant]]]:
        """Each problem that has any of `chosen`, with all its mutants and with those."""
        if not chosen:
            raise MutkernError(f"{self.root}: no mutants of these families and rules")
        groups = [
            (p, every, [m for m in chosen if m.problem == p.problem.name]) for p, every in self.problems
        ]
        return [group for group in groups if group[2]]

    def find(self, name: str) -> tuple[LoadedProblem, list[Mutant], Mutant]:
        """`name` is an id, or any part of one that is unique."""
        found = [(loaded, mutants, m) for loaded, mutants in self.problems for m in mutants if name in m.id]
        if len(found) == 1:
            return found[0]
        if not found:
            raise MutkernError(f"no mutant in {self.root} has the id {name!r}; `mutkern list` shows the ids")
        raise MutkernError(f"{name!r} fits {len(found)} mutants: {', '.join(m.id for *_, m in found[:6])}")


def select(
    mutants: list[Mutant],
    known: Collection[str],
    families: list[str],
    globs: list[str],
    sample: int | None,
    seed: int,
) -> list[Mutant]:
    for family in families:
        if family not in FAMILIES:
            raise MutkernError(f"there is no family {family!r}; there are: {', '.join(FAMILIES)}")
    for glob in globs:
        if not fnmatch.filter(known, glob):
            raise MutkernError(f"no rule matches {glob!r}; `mutkern rules` lists them")
    rules = {name for glob in globs or ["*"] for name in fnmatch.filter(known, glob)}
    chosen = [m for m in mutants if m.rule in rules and m.family in (families or FAMILIES)]
    return chosen if sample is None else _sample(chosen, sample, seed)


def _sample(mutants: list[Mutant], size: int, seed: int) -> list[Mutant]:
    """`size` mutants, and the same share of the controls. A larger sample holds every smaller one."""
    shuffled = sorted(mutants, key=lambda mutant: cache.digest(seed, mutant.id))
    faulty, benign = ([mutant.id for mutant in shuffled if mutant.benign == flag] for flag in (False, True))
    kept = {*faulty[:size], *benign[: -(-size * len(benign) // len(faulty)) if faulty else size]}
    return [mutant for mutant in mutants if mutant.id in kept]
