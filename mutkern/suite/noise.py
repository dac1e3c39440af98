"""The rounding noise of correct variants on each candidate input, from which a checker's limits follow."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from mutkern.corpus.program import Program
from mutkern.corpus.recipe import Recipe
from mutkern.suite.matrix import Matrix
from mutkern.witness.judge import MAX_NOISE
from mutkern.witness.measure import MEASURES, Errors, floors, is_exact, is_tested_for_bias, worst_of
from mutkern.witness.neighbours import redrawn

_NEIGHBOURS = 6
# A checker will meet algorithms that the corpus lacks. Those may round where the originals are exact.
_MIN_ROUNDINGS, _FLOAT32_EPSILON = 8, 2.0**-23


class CandidateNoise:
    """The worst errors of correct variants on each candidate.

    `estimate` runs only the originals, on the input itself. `refine` adds more runs, so it can only raise
    the noise and lose detections.
    """

    def __init__(self, matrix: Matrix, originals: Sequence[Program], controls: Sequence[Program]) -> None:
        self._matrix, self._problem = matrix, matrix.problem
        self._originals, self._controls = originals, controls
        self._worst: dict[Recipe, Errors] = {}
        self._refined: set[Recipe] = set()

    def _floor(self, case: Recipe) -> Errors:
        precision, specs = self._problem.precision, self._problem.form(case.choices).outputs.values()
        least = _MIN_ROUNDINGS * min(precision.epsilon, _FLOAT32_EPSILON)
        return tuple(max(x, 0.0 if is_exact(t) else least) for t in specs for x in floors(t, precision))

    def _tested(self, case: Recipe) -> list[bool]:
        precision, specs = self._problem.precision, self._problem.form(case.choices).outputs.values()
        return [flag for spec in specs for flag in (True, True, is_tested_for_bias(spec, precision))]

    def estimate(self, cases: Iterable[Recipe]) -> None:
        """Measures the originals on inputs that are new."""
        self._measure({case: dict.fromkeys(self._originals, (case,)) for case in cases})

    def refine(self, cases: Iterable[Recipe]) -> bool:
        """Also measures the controls, and neighbours of each input. Returns False if all had been refined."""
        runs = {}
        for case in (case for case in cases if case not in self._refined):
            near = (case, _second_draw(case), *redrawn(self._problem, case, _NEIGHBOURS))
            few = (*near[:2], next(n for n in near if n.fills and all(fill.dither for _, fill in n.fills)))
            runs[case] = dict.fromkeys(self._originals, near) | dict.fromkeys(self._controls, few)
        self._measure(runs)
        self._refined.update(runs)
        return bool(runs)

    def _measure(self, runs: Mapping[Recipe, Mapping[Program, Sequence[Recipe]]]) -> None:
        """Sets the noise of each candidate to the worst error of the runs that are listed for it."""
        wanted: dict[Program, list[Recipe]] = {}
        for listed in runs.values():
            for program, cases in listed.items():
                wanted.setdefault(program, []).extend(cases)
        self._matrix.fill("Measuring noise", wanted, are_correct=True)
        for case, listed in runs.items():
            cells = (self._matrix.cells[program, near] for program in listed for near in listed[program])
            self._worst[case] = worst_of([self._floor(case), *(cell.errors for cell in cells)])

    def is_usable(self, case: Recipe) -> bool:
        """Tells whether correct variants are close enough to the reference for this input to be a test."""
        return max(itertools.compress(self._worst[case], self._tested(case))) <= MAX_NOISE

    def times(self, factor: float, case: Recipe) -> Errors:
        """Returns a multiple of the noise. It is huge, but finite, for an error that is not tested."""
        pairs = zip(self._worst[case], self._tested(case), strict=True)
        return tuple(factor * worst if tested else 1e300 for worst, tested in pairs)

    def limits(self, factor: float, case: Recipe) -> dict[str, list[float]]:
        """Returns each output's limits for a checker: rounded up to two digits, or 0 if it must be exact."""
        limits: dict[str, list[float]] = {name: [] for name in self._problem.form(case.choices).outputs}
        for i, limit in itertools.compress(enumerate(self.times(factor, case)), self._tested(case)):
            step = 10.0 ** (math.floor(math.log10(limit)) - 1)
            rounded = float(f"{math.ceil(limit / step) * step:.1e}") if limit > 1e-25 else 0
            limits[list(limits)[i // MEASURES]].append(rounded)
        return limits

    def steps(self, case: Recipe) -> int:
        """Returns the run time of the originals on this input, in steps."""
        return sum(self._matrix.cells[original, case].steps for original in self._originals)

    def answer_varies(self, case: Recipe) -> bool:
        """Tells whether the expected output changes with the seed. That is assumed until it is measured."""
        if case not in self._refined:
            return True
        first, second = (self._matrix.cells[self._originals[0], c] for c in (case, _second_draw(case)))
        return not math.isclose(first.checksum, second.checksum, rel_tol=1e-6)


def _second_draw(case: Recipe) -> Recipe:
    """Returns the input with which a checker refills the tensors."""
    return replace(case, seed=case.seed + 1)
