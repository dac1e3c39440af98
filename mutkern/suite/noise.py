"""How far correct variants err on each candidate input."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from mutkern.corpus.program import Program
from mutkern.corpus.recipe import Recipe
from mutkern.suite.matrix import Matrix
from mutkern.witness.judge import MAX_NOISE
from mutkern.witness.measure import MEASURES, Errors, floors, is_tested_for_bias, worst_of
from mutkern.witness.neighbours import redrawn

_NEIGHBOURS = 6
# A checker will meet algorithms that the corpus lacks. Where its own are all but exact, those need not be.
_ROUNDINGS, _FLOAT32_EPSILON = 8, 2.0**-23


class Noise:
    """At first, of the originals on the input alone. `refine` can only raise it, and so lose detections."""

    def __init__(self, matrix: Matrix, originals: Sequence[Program], controls: Sequence[Program]) -> None:
        self._matrix, self._problem, self._originals, self._controls = (
            matrix,
            matrix.problem,
            originals,
            controls,
        )
        self._worst: dict[Recipe, Errors] = {}
        self._refined: set[Recipe] = set()
        self._floor, self._tested = list[float](), list[bool]()
        for spec in self._problem.outputs.values():
            is_exact = not (spec.dtype.is_floating_point or spec.quantised or spec.compare_by)
            working = min(self._problem.precision.epsilon, _FLOAT32_EPSILON)
            least = 0.0 if is_exact else _ROUNDINGS * working
            self._floor += [max(floor, least) for floor in floors(spec, self._problem.precision)]
            self._tested += [True, True, is_tested_for_bias(spec, self._problem.precision)]

    def estimate(self, cases: Iterable[Recipe]) -> None:
        self._measure(
            {case: dict.fromkeys(self._originals, (case,)) for case in cases if case not in self._worst}
        )

    def refine(self, cases: Iterable[Recipe]) -> bool:
        """Adds the controls, and neighbours of each input. False if that had been done for all."""
        runs = {}
        for case in cases:
            if case not in self._refined:
                near = (case, second_draw(case), *redrawn(self._problem, case, _NEIGHBOURS))
                dithered = next(n for n in near if all(fill.dither for _, fill in n.fills) and n.fills)
                runs[case] = dict.fromkeys(self._originals, near) | dict.fromkeys(
                    self._controls, (*near[:2], dithered)
                )
        self._measure(runs)
        self._refined.update(runs)
        return bool(runs)

    def _measure(self, runs: Mapping[Recipe, Mapping[Program, Sequence[Recipe]]]) -> None:
        wanted: dict[Program, list[Recipe]] = {}
        for own in runs.values():
            for program, cases in own.items():
                wanted.setdefault(program, []).extend(cases)
        self._matrix.fill("Measuring noise", wanted)
        for case, own in runs.items():
            errors = [
                self._matrix.cells[program, near].errors for program, cases in own.items() for near in cases
            ]
            self._worst[case] = worst_of([tuple(self._floor), *errors])

    def is_usable(self, case: Recipe) -> bool:
        return all(
            worst <= MAX_NOISE
            for worst, tested in zip(self._worst[case], self._tested, strict=True)
            if tested
        )

    def times(self, factor: float, case: Recipe) -> Errors:
        """Huge, but finite, for a measure that is not tested."""
        pairs = zip(self._worst[case], self._tested, strict=True)
        return tuple(factor * worst if tested else 1e300 for worst, tested in pairs)

    def limits(self, factor: float, case: Recipe) -> dict[str, list[float]]:
        """As a checker spells them: by output, rounded up to two digits, and zero for an exact one."""
        limits: dict[str, list[float]] = {name: [] for name in self._problem.outputs}
        for i, limit in enumerate(self.times(factor, case)):
            if self._tested[i]:
                step = 10.0 ** (math.floor(math.log10(limit)) - 1)
                rounded = float(f"{math.ceil(limit / step) * step:.1e}") if limit > 1e-25 else 0
                limits[list(limits)[i // MEASURES]].append(rounded)
        return limits

    def steps(self, case: Recipe) -> int:
        return sum(self._matrix.cells[original, case].steps for original in self._originals)

    def answer_varies(self, case: Recipe) -> bool:
        """With the draw. Taken to, until the case is refined."""
        first, second = (self._matrix.cells.get((self._originals[0], c)) for c in (case, second_draw(case)))
        assert first is not None
        return (
            case not in self._refined
            or second is None
            or not math.isclose(first.size, second.size, rel_tol=1e-6)
        )


def second_draw(case: Recipe) -> Recipe:
    """The one that a checker refills the tensors with."""
    return replace(case, seed=case.seed + 1)
