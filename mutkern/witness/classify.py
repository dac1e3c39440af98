"""Sorts the mutants of declared problems into faults, controls, and those that are outside the rates."""

import collections
import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from mutkern.corpus.loader import PROBLEM_FILE
from mutkern.corpus.program import Program
from mutkern.corpus.recipe import Recipe
from mutkern.errors import MutkernError
from mutkern.model import Reason, by_problem
from mutkern.mutate.mutants import Mutant
from mutkern.mutate.rule import LONG_INPUTS
from mutkern.witness.context import ProblemContext, contained
from mutkern.witness.judge import Judgement
from mutkern.witness.search import (
    CLOSE_BUDGET,
    DEFAULT_BUDGET,
    ONE_SIZE_BUDGET,
    ONE_SIZE_CLOSE_BUDGET,
    Budget,
    Search,
)
from mutkern.witness.state import Classification, ProblemState
from mutkern.witness.triage import Triage, compile_all
from mutkern.workers.pool import Failure


class MutantClassifier:
    """Compiles mutants, replays their stored witnesses, and searches for those that were never searched.

    Each step takes all of its problems at once, so that no worker waits. With `resume`, the search goes on
    until each mutant has a witness or has used its budget on this device.
    """

    def __init__(
        self, states: Sequence[ProblemState], resume: bool = False, budget: int | None = None
    ) -> None:
        self._states = {state.loaded.problem.name: state for state in states}
        self._pool, self._target = states[0].pool, states[0].context.target
        self._resume, self._budget = resume, budget
        self._classifications: dict[str, Classification] = {}
        self._uncompiled: set[Mutant] = set()  # only a real run shows whether these compile
        self._codes: dict[str, str] = {}  # by id, for the mutants of originals that were `shared`

    def validate_originals(self, thoroughly: bool = False) -> None:
        """Checks them on two ordinary inputs, or else on every standard input of the search."""
        validate = ProblemContext.validate_thoroughly if thoroughly else ProblemContext.validate_originals
        states = [state for state in self._states.values() if not (state.loaded.benchmark or state.obstacle)]
        jobs = [(state.context,) for state in states]
        results = self._pool.map("Checking originals", validate, jobs)
        for state, result in zip(states, results, strict=True):
            if isinstance(result, Failure):
                path = state.loaded.folder / PROBLEM_FILE
                raise MutkernError(f"{path}: cannot run its implementations: {result.reason}")

    def run(self, chosen: Sequence[Mutant], shared: Collection[Program] = ()) -> list[Classification]:
        """Classifies the mutants. Other shards may have duplicates of those of the originals `shared`."""
        self._classifications = {m.id: found for m in chosen if (found := self._of(m).skipped(m))}
        self._triage([mutant for mutant in self._open(chosen) if not mutant.cheat], shared)
        self._replay(self._open(chosen))
        unsearched = dict.fromkeys(filter(self._needs_search, self._open(chosen)))
        if self._target.device == "cuda":
            pairs = ((m, self._of(m).huge_stride_inputs(m, m in unsearched)) for m in self._open(chosen))
            self._confirm("Trying large offsets", pairs, at_once=1)  # each takes three times 2^31 elements
        self._search(searched := self._open(unsearched))
        # The search judged its worst input. A report must say the same as the next run's, which replays.
        self._replay([m for m in searched if self._classifications[m.id].witness])
        results = (self._classifications.get(m.id) or self._of(m).classified(m) for m in chosen)
        return [self._completed(result) for result in results]

    def _completed(self, result: Classification) -> Classification:
        if result.mutant in self._uncompiled and result.judgement and result.judgement.cannot_compile:
            return Classification(result.mutant, Reason.CANNOT_RUN, result.judgement.detail)
        return replace(result, code=self._codes.get(result.mutant.id, ""))

    def _of(self, mutant: Mutant) -> ProblemState:
        return self._states[mutant.problem]

    def _open(self, mutants: Iterable[Mutant]) -> list[Mutant]:
        return [mutant for mutant in mutants if mutant.id not in self._classifications]

    def _triage(self, edits: list[Mutant], shared: Collection[Program]) -> None:
        groups = collections.defaultdict(list)
        for mutant in edits:
            groups[mutant.problem, mutant.original].append(mutant)
        triages = [Triage(self._of(g[0]).context, g, g[0].original in shared) for g in groups.values()]
        compile_all(self._pool, triages)
        for triage in triages:
            self._classifications |= triage.set_aside
            self._codes |= triage.codes
            self._uncompiled |= triage.uncompiled

    def _replay(self, mutants: list[Mutant]) -> None:
        groups = (self._states[name].replays(own) for name, own in by_problem(mutants).items())
        self._confirm("Replaying witnesses", itertools.chain.from_iterable(groups))

    def _confirm(
        self, stage: str, pairs: Iterable[tuple[Mutant, list[Recipe]]], at_once: int | None = None
    ) -> None:
        jobs = [(self._of(mutant).context, mutant, recipes) for mutant, recipes in pairs if recipes]
        for index, result in self._pool.stream(stage, _confirm, jobs, at_once=at_once):
            _, mutant, recipes = jobs[index]
            if isinstance(result, Failure):
                self._classifications[mutant.id] = Classification(mutant, Reason.NOT_JUDGED, result.reason)
            elif result[0] is not None:
                witness = recipes[recipes.index(result[0])]  # which many share, unlike the worker's copy
                self._of(mutant).remember(mutant, (witness,))
                self._classifications[mutant.id] = self._of(mutant).classified(mutant, witness, result[1])

    def _needs_search(self, mutant: Mutant) -> bool:
        if not self._resume:
            return not self._of(mutant).store.get(mutant).searches
        progress = self._of(mutant).search_state(mutant)
        return progress.tried < self._budget_of(mutant).of(progress)

    def _budget_of(self, mutant: Mutant) -> Budget:
        if self._of(mutant).loaded.has_one_size:
            return Budget(self._budget or ONE_SIZE_BUDGET, self._budget or ONE_SIZE_CLOSE_BUDGET)
        close = DEFAULT_BUDGET if mutant.benign else CLOSE_BUDGET
        # With choices, the standard inputs are twice as many.
        factor = 2 if self._of(mutant).loaded.problem.choices else 1
        usual, close = (
            self._budget or factor * DEFAULT_BUDGET,
            self._budget or max(factor * DEFAULT_BUDGET, close),
        )
        return Budget(usual, close, mutant.needs == LONG_INPUTS)

    def _search(self, mutants: list[Mutant]) -> None:
        # Controls use their whole budget, so they start first and no worker is left with one at the end.
        mutants = [m for own in by_problem(mutants).values() for m in sorted(own, key=lambda m: not m.benign)]
        jobs = [(self._of(m).context, m, self._of(m).search_state(m), self._budget_of(m)) for m in mutants]
        for index, result in self._pool.stream("Searching for witnesses", _search, jobs):
            state = self._of(mutant := mutants[index])
            if isinstance(result, Failure):
                self._classifications[mutant.id] = Classification(mutant, Reason.NOT_JUDGED, result.reason)
                continue
            progress, witnesses, judgement = result
            state.remember(mutant, witnesses, {self._target.device: progress})
            witness = witnesses[0] if witnesses else None
            self._classifications[mutant.id] = state.classified(mutant, witness, judgement)


def classify(
    state: ProblemState, chosen: Sequence[Mutant], resume: bool = False, budget: int | None = None
) -> list[Classification]:
    """Classifies some mutants of one problem, after checking its originals."""
    (classifier := MutantClassifier([state], resume, budget)).validate_originals()
    if resume:
        classifier.validate_originals(thoroughly=True)
    return classifier.run(chosen)


# Workers get the mutant and make its program: the programs of a whole corpus would fill the controller.
def _confirm(
    context: ProblemContext, mutant: Mutant, recipes: list[Recipe]
) -> tuple[Recipe | None, Judgement] | Failure:
    return contained(mutant.original, context.confirm, mutant.program, recipes)


def _search(
    context: ProblemContext, mutant: Mutant, progress: Search, budget: Budget
) -> tuple[Search, tuple[Recipe, ...], Judgement] | Failure:
    return contained(mutant.original, context.search, mutant.program, progress, budget)
