"""A corpus as the subject. Its problems declare their legal inputs, so each fault has a stored witness."""

import collections
import functools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from mutkern import cache
from mutkern.audit.checker import Trial
from mutkern.audit.subject import Original, Planner, Subject
from mutkern.audit.trials import Trials
from mutkern.changes import Changes
from mutkern.corpus.loader import PROBLEM_FILE, LoadedProblem
from mutkern.corpus.overlay import home_of
from mutkern.device import Target
from mutkern.device.base import UNLIMITED, RunOptions
from mutkern.device.runner import step_limit
from mutkern.files import PathLike
from mutkern.imported.convert import Converted
from mutkern.imported.settings import as_options
from mutkern.mutate.mutants import Mutant
from mutkern.report.privacy import shown
from mutkern.selection import Catalogue, Corpus
from mutkern.subjects.corpus.calls import Interface
from mutkern.subjects.corpus.recording import CorpusRecording
from mutkern.witness.classify import MutantClassifier
from mutkern.witness.replay import show_wrong
from mutkern.witness.state import Classification, ProblemState
from mutkern.witness.store import Store
from mutkern.workers.pool import Pool


class CorpusSubject(Subject):
    """A folder of problems, or a benchmark that has been imported as one."""

    has_contexts = True

    def __init__(
        self, corpus: Corpus | Converted, rules: PathLike | Iterable[PathLike], pool: Pool | None = None
    ) -> None:
        self._catalogue = catalogue = Catalogue.load(corpus, rules, pool=pool)
        self.root, self.rules, self.mutants = catalogue.root, catalogue.rules, catalogue.mutants
        self.name, self.settings = catalogue.name, {"corpus": self.root.name}
        self.programs = [original for loaded, _ in catalogue.problems for original in loaded.originals]
        self.assumptions, self.unaudited = catalogue.converted.assumptions, catalogue.converted.unaudited
        self.words = as_options(catalogue.converted.settings, shown)

    def start(self, chosen: Sequence[Mutant], target: Target, pool: Pool) -> str:
        groups = self._catalogue.by_problem(list(chosen))
        self._states = [ProblemState(loaded, mutants, target, pool) for loaded, mutants, _ in groups]
        return cache.digest([state.digests for state in self._states])[:16]

    def validate(self) -> None:
        MutantClassifier(self._states).validate_originals()

    def planner(self, trials: Trials, likely: Sequence[Mutant]) -> Planner:
        return CorpusPlanner(trials, self._states, likely)

    def classify(self, mutants: Sequence[Mutant], elsewhere: Sequence[Mutant]) -> list[Classification]:
        return MutantClassifier(self._states).run(mutants, {m.original for m in elsewhere if not m.cheat})

    def changed(
        self, changes: Changes, chosen: list[Mutant], global_files: set[Path]
    ) -> tuple[list[Mutant], Path | None]:
        if culprit := changes.first_among(global_files):
            return chosen, culprit
        narrowed = []
        for loaded, _, mutants in self._catalogue.by_problem(chosen):
            narrowed += mutants if changes.first_among(_definition(loaded)) else changes.touching(mutants)
        return narrowed, None

    @property
    def own_files(self) -> set[Path]:
        problems = (loaded for loaded, _ in self._catalogue.problems)
        return super().own_files | {file.resolve() for loaded in problems for file in _definition(loaded)}

    def stored_witnesses(self, mutant: Mutant) -> list[dict[str, Any]]:
        loaded, _, _ = self._catalogue.find(mutant.id)
        return [recipe.to_json() for recipe in Store(loaded).get(mutant).witnesses]

    def replay(
        self, mutant: Mutant, target: Target, pool: Pool, shrink: bool, export: Path | None
    ) -> dict[str, Any]:
        self.start([mutant], target, pool)
        return show_wrong(self._states[0], mutant, shrink, export)

    def folders(self, chosen: Sequence[Mutant]) -> set[Path]:
        originals = (o for loaded, *_ in self._catalogue.by_problem(list(chosen)) for o in loaded.originals)
        return {self.root, *(home_of(file) for original in originals for file in original.library)}


class CorpusPlanner(Planner):
    """Every variant is already classified, so the checker runs once on each, and its calls only explain."""

    least_runs_on_originals = 5

    def __init__(self, trials: Trials, states: Sequence[ProblemState], likely: Sequence[Mutant] = ()) -> None:
        self.trials, self.workload = trials, collections.Counter(mutant.original for mutant in likely)
        self._states = states
        self._by_name = {state.loaded.problem.name: state for state in states}
        runnable = [state.loaded for state in states if not state.obstacle]
        # Trials share these to save memory. A worker records into a copy of its own.
        self._recording, self._run_options = functools.cache(_recording), functools.cache(RunOptions)
        self._originals = {p: Original(p, loaded.problem) for loaded in runnable for p in loaded.originals}
        self.originals = list(self._originals.values())

    def check_originals(self) -> None:
        """If the checker rejects an original, it may be the original that is wrong."""
        names = {o.problem.name for o in self.originals if o.problem and o.is_called and not o.accepted_seeds}
        if states := [state for state in self._states if state.loaded.problem.name in names]:
            MutantClassifier(states).validate_originals(thoroughly=True)

    def original_of(self, mutant: Mutant) -> Original:
        return self._originals[mutant.original]

    def trial(
        self, original: Original, classified: Classification | None, seed: int, is_first: bool
    ) -> Trial:
        assert original.problem is not None
        state, in_worker = self._by_name[original.problem.name], self.trials.checker.runs_in_worker
        mutant, runs = classified.mutant if classified else None, list(original.runs.values())
        # The coverage of a command is measured from copies of its inputs, in every run.
        explains = self.trials.explain and (is_first or not (mutant or in_worker))
        recording = None
        if explains or (in_worker and not mutant):
            recording = self._recording(
                state,
                folder=self.trials.scratch if explains else None,
                witness=classified.witness if classified else None,
                is_in_worker=in_worker,
                is_on=explains and not (mutant and mutant.races_the_recorder),
                runs_again=bool(mutant) and not in_worker and runs[0].error is None,
                covers_inputs=not mutant,
            )
        limit = step_limit(max(run.steps for run in runs)) if mutant else UNLIMITED
        run_options = self._run_options(seed=seed, step_limit=limit)
        return Trial(
            original.program,
            state.context.target,
            seed,
            mutant,
            state.context,
            recording,
            run_options=run_options,
            is_observed=bool(mutant) and any(run.code for run in runs),
        )


def _recording(state: ProblemState, **fields: Any) -> CorpusRecording:
    inputs = state.loaded.problem.inputs
    return CorpusRecording(
        names=tuple(inputs),
        scalars={name: spec.dtype for name, spec in inputs.items() if not spec.axes},
        interface=Interface.of(state.loaded.problem),
        context=state.context,
        **fields,
    )


def _definition(loaded: LoadedProblem) -> list[Path]:
    """The files that bear on all of a problem's mutants."""
    sources = {file for original in loaded.originals for file in original.library}
    files = (loaded.folder / PROBLEM_FILE, *loaded.helpers)
    return [file for file in files if file.resolve() not in sources]
