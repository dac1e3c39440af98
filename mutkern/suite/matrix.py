"""The errors of variants on candidate inputs, measured only when they are asked for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from mutkern.corpus.program import Program
from mutkern.corpus.recipe import Recipe
from mutkern.device import any_broken
from mutkern.errors import IncompleteError
from mutkern.suite.cells import Cell, fill_cells
from mutkern.suite.emit import emit_harness
from mutkern.witness.measure import Errors
from mutkern.witness.state import ProblemState
from mutkern.workers.checkpoint import Checkpoint
from mutkern.workers.pool import Failure

_CASES_IN_A_JOB = 12


class Matrix:
    def __init__(self, state: ProblemState) -> None:
        self.problem, self._state = state.loaded.problem, state
        self._harness = emit_harness(state.loaded)
        self.cells: dict[tuple[Program, Recipe], Cell] = {}

    def fill(
        self,
        stage: str,
        wanted: Mapping[Program, Sequence[Recipe]],
        enough: Mapping[Recipe, Errors] | None = None,
    ) -> None:
        """A variant needs no more cases once its errors on one are above `enough`."""
        work = []
        for program, cases in wanted.items():
            known = {case: self.cells[program, case] for case in cases if (program, case) in self.cells}
            if enough and any(cell.exceeds(enough[case]) > 1 for case, cell in known.items()):
                continue
            missing = [case for case in dict.fromkeys(cases) if case not in known]
            size = len(missing) + 1 if enough else _CASES_IN_A_JOB
            work += [(program, missing[start : start + size]) for start in range(0, len(missing), size)]
        jobs = [(fill_cells, self._state.context, self._harness, *item, enough or {}) for item in work]
        results = self._state.pool.map(stage, Checkpoint(any_broken).step, jobs)
        for (program, _), result in zip(work, results, strict=True):
            if isinstance(result, Failure):
                raise IncompleteError(f"{program.path}: cannot run a variant of it: {result.reason}")
            self.cells |= {(program, case): cell for case, cell in result.items()}
