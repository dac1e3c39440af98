"""Has the workers compile mutants in batches, before each stage that runs them."""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from mutkern.audit.checker import Trial
from mutkern.audit.events import Events
from mutkern.audit.trials import Run, Trials
from mutkern.checkers.process.events import NativeKernelUsed
from mutkern.mutate.mutants import Mutant
from mutkern.nvcc.survey import survey
from mutkern.nvcc.unit import Unit
from mutkern.nvcc.variants import MutantCode, compile_mutants, is_swapped
from mutkern.workers.pool import Failure

_MOST_MUTANTS_A_PASS = 96  # beyond that, reading the headers again costs little


@dataclass
class CompilingTrials(Trials):
    """It learns from the runs on the original which kernels each test launches."""

    launched: dict[str, set[NativeKernelUsed]] = field(default_factory=dict)  # by scope
    compiled: dict[Mutant, set[NativeKernelUsed]] = field(default_factory=dict)

    def events(self, stage: str, trials: Sequence[Trial], may_fail: bool = False) -> Events:
        events = super().events(stage, trials, may_fail)
        for scope, used in events.by_scope(NativeKernelUsed).items():
            self.launched.setdefault(scope, set()).update(used)
        return events

    def stream(self, stage: str, trials: Sequence[Trial]) -> Iterator[tuple[int, Run]]:
        wanted = collections.defaultdict[Mutant, set[NativeKernelUsed]](set)
        for trial in trials:
            if trial.mutant and is_swapped(trial.mutant) and self.log.get(self.key_of(trial)) is None:
                kernels = {used for test in trial.tests or () for used in self.launched.get(test, ())}
                wanted[trial.mutant] |= kernels - self.compiled.get(trial.mutant, set())
        if any(wanted.values()):
            self.compile(trials[0], wanted)
        yield from super().stream(stage, trials)

    def compile(
        self, pattern: Trial, wanted: Mapping[Mutant, Iterable[NativeKernelUsed]]
    ) -> dict[Mutant, dict[str, MutantCode | Failure]]:
        """Gives each mutant's code in each unit in which it edits a device function."""
        assert pattern.build is not None
        by_unit = collections.defaultdict[str, dict[Mutant, list[str]]](dict)
        for mutant, kernels in wanted.items():
            self.compiled.setdefault(mutant, set()).update(kernels)
            for used in sorted(kernels, key=lambda used: (used.unit, used.name)):
                by_unit[used.unit].setdefault(mutant, []).append(used.name)
        jobs = []
        for unit, own in ((Unit(pattern.build, key), own) for key, own in by_unit.items()):
            files = {place.file for place in survey(unit, pattern.original).places}
            pairs = sorted(
                ((m, names) for m, names in own.items() if m.file in files), key=lambda p: p[0].edit
            )
            passes = max(
                math.ceil(len(pairs) / _MOST_MUTANTS_A_PASS), min(self.pool.size, len(pairs) // 2), 1
            )
            bounds = (len(pairs) * n // passes for n in range(passes + 1))
            jobs += [
                (unit, pattern.original, dict(pairs[a:b])) for a, b in itertools.pairwise(bounds) if a < b
            ]
        found = collections.defaultdict[Mutant, dict[str, MutantCode | Failure]](dict)
        for (unit, _, own), codes in zip(
            jobs, self.pool.map("Compiling mutants", compile_mutants, jobs), strict=True
        ):
            for mutant, code in (dict.fromkeys(own, codes) if isinstance(codes, Failure) else codes).items():
                found[mutant][unit.key] = code
        return found
