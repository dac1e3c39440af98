"""Gives mutants their standing. Each step takes all problems at once, so that no worker waits for one."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection, Iterable, Sequence

from mutkern.corpus.loader import PROBLEM_FILE
from mutkern.corpus.program import Program
from mutkern.corpus.recipe import Recipe
from mutkern.errors import MutkernError
from mutkern.mutate.mutants import Mutant, by_problem
from mutkern.mutate.rule import LONG_INPUTS
from mutkern.witness.bench import Bench
from mutkern.witness.judge import Ruling
from mutkern.witness.search import CLOSE_BUDGET, DEFAULT_BUDGET, Budget, Search
from mutkern.witness.survey import Standing, Survey, why_skipped
from mutkern.witness.triage import Triage, compile_all
from mutkern.workers.pool import Failure


class Examination:
    """It searches only for mutants that were never searched in their present form.

    With `resume`, it goes on until each mutant has a witness or has had its budget on this device.
    """

    def __init__(self, surveys: Sequence[Survey], resume: bool = False, budget: int | None = None) -> None:
        self._surveys = {survey.loaded.problem.name: survey for survey in surveys}
        self._pool, self._target = surveys[0].pool, surveys[0].bench.target
        self._resume, self._budget = resume, budget
        self._standings: dict[str, Standing] = {}
        self.codes: dict[str, str] = {}  # by id, for the mutants of originals that were `shared`

    def vouch_for_originals(self) -> None:
        surveys = list(self._surveys.values())
        results = self._pool.map("Checking originals", Bench.vouch, [(survey.bench,) for survey in surveys])
        for survey, result in zip(surveys, results, strict=True):
            if isinstance(result, Failure):
                path = survey.loaded.folder / PROBLEM_FILE
                raise MutkernError(f"{path}: cannot run its implementations: {result.reason}")

    def run(self, chosen: Sequence[Mutant], shared: Collection[Program] = ()) -> list[Standing]:
        """Other shards have mutants of the originals in `shared`, which may be duplicates of these."""
        reasons = ((mutant, why_skipped(mutant, self._target)) for mutant in chosen)
        self._standings = {m.id: Standing(m, "skipped", why) for m, why in reasons if why}
        self._triage([mutant for mutant in self._open(chosen) if not mutant.cheat], shared)
        self._replay(self._open(chosen))
        unsearched = dict.fromkeys(filter(self._needs_search, self._open(chosen)))
        if self._target.device == "cuda":
            pairs = ((m, self._of(m).distant_inputs(m, m in unsearched)) for m in self._open(chosen))
            self._confirm("Trying large offsets", pairs, at_once=1)  # each takes three times 2^31 elements
        self._search(searched := self._open(unsearched))
        # The search ruled on its worst input. A report must say the same as the next run's, which replays.
        self._replay([m for m in searched if self._standings[m.id].witness])
        return [self._standings.get(mutant.id) or self._of(mutant).standing(mutant) for mutant in chosen]

    def _of(self, mutant: Mutant) -> Survey:
        return self._surveys[mutant.problem]

    def _open(self, mutants: Iterable[Mutant]) -> list[Mutant]:
        return [mutant for mutant in mutants if mutant.id not in self._standings]

    def _triage(self, edits: list[Mutant], shared: Collection[Program]) -> None:
        groups = collections.defaultdict(list)
        for mutant in edits:
            groups[mutant.problem, mutant.original].append(mutant)
        triages = [Triage(self._of(own[0]).bench, own, own[0].original in shared) for own in groups.values()]
        compile_all(self._pool, triages)
        for triage, own in zip(triages, groups.values(), strict=True):
            aside = triage.set_aside
            found = ((mutant, aside[mutant.id]) for mutant in own if mutant.id in aside)
            self._standings |= {m.id: Standing(m, why.status, why.reason) for m, why in found}
            self.codes |= triage.codes

    def _replay(self, mutants: list[Mutant]) -> None:
        groups = (self._surveys[name].replays(own) for name, own in by_problem(mutants).items())
        self._confirm("Replaying witnesses", itertools.chain.from_iterable(groups))

    def _confirm(
        self, stage: str, pairs: Iterable[tuple[Mutant, list[Recipe]]], at_once: int | None = None
    ) -> None:
        jobs = [(self._of(mutant).bench, mutant, recipes) for mutant, recipes in pairs if recipes]
        for index, result in self._pool.stream(stage, _confirm, jobs, at_once=at_once):
            _, mutant, recipes = jobs[index]
            if isinstance(result, Failure):
                self._standings[mutant.id] = Standing(mutant, "error", result.reason)
            elif result[0] is not None:
                witness = recipes[recipes.index(result[0])]  # which many share, unlike the worker's copy
                self._of(mutant).remember(mutant, (witness,))
                self._standings[mutant.id] = self._of(mutant).standing(mutant, witness, result[1])

    def _needs_search(self, mutant: Mutant) -> bool:
        if not self._resume:
            return not self._of(mutant).store.get(mutant).searches
        state = self._of(mutant).search_state(mutant)
        return state.tried < self._budget_of(mutant).of(state)

    def _budget_of(self, mutant: Mutant) -> Budget:
        close = DEFAULT_BUDGET if mutant.benign else CLOSE_BUDGET
        return Budget(self._budget or DEFAULT_BUDGET, self._budget or close, mutant.needs == LONG_INPUTS)

    def _search(self, mutants: list[Mutant]) -> None:
        # Controls use their whole budget, so they start first and no worker is left with one at the end.
        mutants = [m for own in by_problem(mutants).values() for m in sorted(own, key=lambda m: not m.benign)]
        jobs = [(self._of(m).bench, m, self._of(m).search_state(m), self._budget_of(m)) for m in mutants]
        for index, result in self._pool.stream("Searching for witnesses", _search, jobs):
            survey = self._of(mutant := mutants[index])
            if isinstance(result, Failure):
                self._standings[mutant.id] = Standing(mutant, "error", result.reason)
                continue
            state, witnesses, ruling = result
            survey.remember(mutant, witnesses, {self._target.device: state})
            self._standings[mutant.id] = survey.standing(mutant, next(iter(witnesses), None), ruling)


def examine(
    survey: Survey, chosen: Sequence[Mutant], resume: bool = False, budget: int | None = None
) -> list[Standing]:
    """Of one problem, originals first."""
    (examination := Examination([survey], resume, budget)).vouch_for_originals()
    return examination.run(chosen)


# Workers get the mutant and make its program: the programs of a whole corpus would fill the controller.
def _confirm(bench: Bench, mutant: Mutant, recipes: list[Recipe]) -> tuple[Recipe | None, Ruling]:
    return bench.confirm(mutant.program, recipes)


def _search(
    bench: Bench, mutant: Mutant, state: Search, budget: Budget
) -> tuple[Search, tuple[Recipe, ...], Ruling]:
    return bench.search(mutant.program, state, budget)
