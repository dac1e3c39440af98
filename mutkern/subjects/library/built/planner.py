"""A built project's side of an audit. Its mutants are compiled first, so many need no run."""

import collections
from collections.abc import Sequence
from dataclasses import replace

from mutkern import cache
from mutkern.audit.subject import Result
from mutkern.checkers.process.events import NativeKernelUsed
from mutkern.model import Reason
from mutkern.mutate.mutants import Mutant
from mutkern.nvcc import launch_code
from mutkern.nvcc.survey import Survey, warm_up
from mutkern.nvcc.variants import MutantCode, change_of, is_swapped
from mutkern.subjects.library.built.baseline import BuiltBaseline
from mutkern.subjects.library.built.compiler import CompilingTrials
from mutkern.subjects.library.classify import as_unchanged
from mutkern.subjects.library.planner import LibraryPlanner
from mutkern.witness.state import Classification, same_code
from mutkern.witness.triage import rank_among_duplicates
from mutkern.workers.local import LocalPool
from mutkern.workers.pool import Failure

_SHARED = "it edits a constant or a function that the host may use too, which would need a whole new build"
_NO_SWITCH = "nvcc cannot compile its function with a switch between mutants, so it would need a new build"


class BuiltPlanner(LibraryPlanner):
    """`trials` must be `CompilingTrials`."""

    kind_of_baseline = BuiltBaseline
    trials: CompilingTrials
    _baseline: BuiltBaseline

    def check_originals(self) -> None:
        super().check_originals()
        assert isinstance(self.trials.pool, LocalPool)
        used = {used.unit for used in self._baseline.trace.of(NativeKernelUsed)}
        trial = self._baseline.trial
        self.trials.pool.prepare(warm_up, trial.build, sorted(used), trial.original, is_harmless=True)
        self._known: dict[Mutant, Classification] = {}

    def prepare(self, mutants: Sequence[Mutant]) -> None:
        """Finds the mutants that do not compile, and those whose code is the original's or another's."""
        baseline, surveys = self._baseline, self._baseline.surveys()
        for mutant in mutants:
            if mutant.language == launch_code.LANGUAGE:
                self._known |= self._left_out_of_switch(mutant, surveys)
            elif is_swapped(mutant) and not any(change_of(found, mutant, ()) for found in surveys):
                self._known[mutant] = Classification(mutant, Reason.NEEDS_REBUILD, _SHARED)
        due = [m for m in mutants if is_swapped(m) and m not in self._known and baseline.reaching(m)]
        launched = set(baseline.trace.of(NativeKernelUsed))
        codes = self.trials.compile(baseline.trial, dict.fromkeys(due, launched))
        groups = collections.defaultdict[str, list[Mutant]](list)
        for mutant in due:
            if digest := self._classify(mutant, codes.get(mutant, {})):
                groups[digest].append(mutant)
        for digest, group in groups.items():
            first, *others = sorted(group, key=rank_among_duplicates)
            code = digest if self.elsewhere else ""
            self._known |= {mutant: replace(same_code(mutant, first), code=code) for mutant in others}
            self._known[first] = Classification(first, code=code)

    def _classify(self, mutant: Mutant, codes: dict[str, MutantCode | Failure]) -> str | None:
        """Returns a digest of the mutant's code, if it must be run."""
        changed: dict[NativeKernelUsed, str] = {}
        for unit, code in codes.items():
            if isinstance(code, Failure):
                self._known[mutant] = Classification(mutant, Reason.NOT_JUDGED, code.reason)
                return None
            if code.error:
                self._known[mutant] = Classification(mutant, Reason.CANNOT_RUN, f"CompileError: {code.error}")
                return None
            changed |= {NativeKernelUsed(unit, name): own for name, own in code.changed.items()}
        if not changed:  # another function of its name may be the one that the tests reach
            is_compared = any(code.compared for code in codes.values() if isinstance(code, MutantCode))
            unreached = Classification(mutant, Reason.UNREACHED, "no test reaches it")
            self._known[mutant] = as_unchanged(mutant, self._baseline) if is_compared else unreached
            return None
        self._baseline.narrowed[mutant] = self._baseline.launching_any(changed)
        return cache.digest(mutant.file, mutant.function, sorted(changed.values()))[:24]

    def _left_out_of_switch(self, mutant: Mutant, surveys: Sequence[Survey]) -> dict[Mutant, Classification]:
        assert self._baseline.trial.build is not None
        numbers = self._baseline.trial.build.launch_mutants
        number, probe = (numbers.get(name) for name in (mutant.id, launch_code.probe_of(mutant)))
        for found in surveys:
            dropped = found.unit.record.dropped if any(p.file == mutant.file for p in found.places) else {}
            if number is None or "" in dropped or str(probe) in dropped:
                return {mutant: Classification(mutant, Reason.NEEDS_REBUILD, _NO_SWITCH)}
            if error := dropped.get(str(number)):
                return {mutant: Classification(mutant, Reason.CANNOT_RUN, f"CompileError: {error}")}
        return {}

    def screen(self, classified: Classification) -> Classification:
        return self._known.get(classified.mutant) or super().screen(classified)

    def _without_duplicates(self, results: list[Result]) -> list[Result]:
        in_python = super()._without_duplicates([r for r in results if r.mutant.file.endswith(".py")])
        marked = {result.mutant: result for result in in_python}
        return [marked.get(result.mutant, result) for result in results]
