"""Loads a corpus and its rules, and picks the mutants that a command is about."""

from __future__ import annotations

import collections
import fnmatch
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from mutkern import cache
from mutkern.corpus.loader import LoadedProblem, load_corpus, load_problem
from mutkern.errors import MutkernError
from mutkern.files import PathLike, as_list
from mutkern.imported.convert import Converted, as_corpus
from mutkern.imported.settings import Imported
from mutkern.model import FAMILIES, by_problem
from mutkern.mutate.mutants import Mutant, are_cached, make_mutants
from mutkern.mutate.rule import Rule
from mutkern.mutate.rule_files import load_rules
from mutkern.workers.pool import Pool

Corpus = PathLike | Imported
_WORTH_SHARING = 8  # problems. Fewer are mutated before the workers have started


@dataclass(frozen=True)
class Catalogue:
    """The problems of a corpus, each with all its mutants."""

    root: Path
    rules: dict[str, Rule]
    problems: list[tuple[LoadedProblem, list[Mutant]]]
    converted: Converted

    @classmethod
    def load(
        cls,
        corpus: Corpus | Converted,
        rule_folders: PathLike | Iterable[PathLike],
        attached: tuple[Path, ...] = (),
        pool: Pool | None = None,
    ) -> Catalogue:
        root = (converted := as_corpus(corpus)).root
        problems, rules = load_corpus(root, attached), load_rules(folders := as_list(rule_folders))
        due = [loaded for loaded in problems if pool and not are_cached(loaded, rules)]
        if pool and len(due) >= _WORTH_SHARING:
            pool.map("Making mutants", _fill_cache, [(loaded.folder, attached, folders) for loaded in due])
        mutated = [(loaded, make_mutants(loaded, rules)) for loaded in problems]
        return cls(root, {rule.name: rule for rule in rules}, mutated, converted)

    @property
    def name(self) -> str:
        """For messages, which must not name a folder in the cache."""
        is_converted = self.root.is_relative_to(cache.place().resolve())
        return str(self.converted.settings.path if is_converted else self.root)

    @property
    def mutants(self) -> list[Mutant]:
        return [mutant for _, mutants in self.problems for mutant in mutants]

    def select(
        self,
        families: list[str],
        globs: list[str],
        sample: int | None = None,
        seed: int = 0,
        stratify: bool = False,
    ) -> list[Mutant]:
        return select(self.mutants, self.rules, families, globs, sample, seed, stratify)

    def by_problem(self, chosen: list[Mutant]) -> list[tuple[LoadedProblem, list[Mutant], list[Mutant]]]:
        """Lists each problem that has any of `chosen`, with all its mutants and with the chosen ones."""
        if not chosen:
            raise MutkernError(f"{self.name}: no mutants of these families and rules")
        own = by_problem(chosen)
        return [(p, every, own[p.problem.name]) for p, every in self.problems if p.problem.name in own]

    def find(self, name: str) -> tuple[LoadedProblem, list[Mutant], Mutant]:
        """Finds a mutant as `find` does, with its problem and all mutants of that."""
        mutant = find(self.mutants, name, self.name)
        return next((p, every, mutant) for p, every in self.problems if p.problem.name == mutant.problem)


def find(mutants: Iterable[Mutant], name: str, where: str) -> Mutant:
    """Finds a mutant by its id, or by any part of it that is unique."""
    if not (found := [mutant for mutant in mutants if name in mutant.id]):
        raise MutkernError(f"no mutant in {where} has the id {name!r}; `mutkern list` shows the ids")
    if len(found) > 1:
        raise MutkernError(f"{name!r} fits {len(found)} mutants: {', '.join(m.id for m in found[:6])}")
    return found[0]


def _fill_cache(folder: Path, attached: tuple[Path, ...], rule_folders: list[PathLike]) -> None:
    make_mutants(load_problem(folder, attached), load_rules(rule_folders))


def select(
    mutants: list[Mutant],
    known: Collection[str],
    families: list[str],
    globs: list[str],
    sample: int | None,
    seed: int,
    stratify: bool = False,
) -> list[Mutant]:
    for family in families:
        if family not in FAMILIES:
            raise MutkernError(f"there is no family {family!r}; there are: {', '.join(FAMILIES)}")
    for glob in globs:
        if not fnmatch.filter(known, glob):
            raise MutkernError(f"no rule matches {glob!r}; `mutkern rules` lists them")
    rules = {name for glob in globs or ["*"] for name in fnmatch.filter(known, glob)}
    chosen = [m for m in mutants if m.rule in rules and m.family in (families or FAMILIES)]
    return chosen if sample is None else _sample(chosen, sample, seed, stratify)


def _sample(mutants: list[Mutant], size: int, seed: int, stratify: bool) -> list[Mutant]:
    """Draws `size` mutants, and the same share of the controls. A larger sample holds every smaller one."""
    shuffled = sorted(mutants, key=lambda mutant: cache.digest(seed, mutant.id))
    if stratify:  # each family is spread evenly through the order
        totals = collections.Counter((mutant.family, mutant.benign) for mutant in mutants)
        seen = collections.Counter[object]()

        def place(mutant: Mutant) -> float:
            seen[stratum := (mutant.family, mutant.benign)] += 1
            return (seen[stratum] - 0.5) / totals[stratum]

        shuffled.sort(key=place)
    faulty, benign = ([mutant.id for mutant in shuffled if mutant.benign == flag] for flag in (False, True))
    kept = {*faulty[:size], *benign[: -(-size * len(benign) // len(faulty)) if faulty else size]}
    return [mutant for mutant in mutants if mutant.id in kept]


def in_shard(mutants: list[Mutant], shard: tuple[int, int] | None) -> list[Mutant]:
    """Neighbours stay together, since they share their problem's noise and compiled code."""
    index, count = shard or (1, 1)
    return mutants[(index - 1) * len(mutants) // count : index * len(mutants) // count]
