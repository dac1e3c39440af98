"""Weighted set cover and maximum coverage, solved exactly where time allows."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import highspy
import pulp

Row = frozenset[int]  # the columns that cover this row


@dataclass(frozen=True)
class Cover:
    """The chosen columns."""

    columns: tuple[int, ...]
    optimal: bool  # the solver proved that no other choice is better


def solve(
    rows: Sequence[Row],
    costs: Sequence[float],
    budget: int | None = None,
    bonuses: Mapping[Row, float] = {},
    penalties: Sequence[float] = (),
    seconds: float = 60.0,
    allowance: float = 0.0,
) -> Cover:
    """Returns the cheapest columns that cover all coverable rows, or the most rows within `budget` columns.

    Ties go to the highest score: the `bonuses` of further rows that are covered, minus the `penalties` of the
    chosen columns. Any part of the budget that is left over is used to raise that score. Without a budget,
    so is the difference between the least cost and `allowance`.
    """
    rows = [row for row in rows if row]
    if not rows:
        return Cover((), True)
    model = _Model(rows, costs, budget, seconds)

    def quality(columns: Collection[int]) -> tuple[int, float]:
        return sum(not row.isdisjoint(columns) for row in rows), -sum(costs[column] for column in columns)

    best = _greedy(rows, costs, budget)
    found, optimal = model.minimise(model.cost - (sum(costs) + 1) * model.covered)
    if found is not None and quality(found) >= quality(best):
        best = found
    if optimal and (bonuses or any(penalties)):
        covered, saving = quality(best)
        most = max(-saving, allowance) + 1e-6
        model.require(model.cost <= most if budget is None else model.covered >= covered)
        bonus = pulp.lpSum(weight * model.meets(row) for row, weight in bonuses.items())
        penalty = pulp.lpSum(weight * x for weight, x in zip(penalties, model.chosen, strict=False))
        found, _ = model.minimise(penalty - bonus)
        best = best if found is None else found
    return Cover(tuple(sorted(best)), optimal)


def _greedy(rows: Sequence[Row], costs: Sequence[float], budget: int | None) -> list[int]:
    """Returns a quick answer, for the case that the solver runs out of time."""
    chosen, left = list[int](), list(rows)
    while left and len(chosen) != budget:
        prices = costs if budget is None else [1] * len(costs)
        gains = [sum(column in row for row in left) / price for column, price in enumerate(prices)]
        chosen.append(gains.index(max(gains)))
        left = [row for row in left if chosen[-1] not in row]
    return chosen


class _Model:
    """The integer program of a cover. It uses only what PuLP 3 and 4 have in common."""

    def __init__(
        self, rows: Sequence[Row], costs: Sequence[float], budget: int | None, seconds: float
    ) -> None:
        self._problem = pulp.LpProblem("cover", pulp.LpMinimize)
        self._rows, self._budget, self._seconds, self._indicators = rows, budget, seconds, 0
        self.chosen = [self._problem.add_variable(f"x{c}", 0, 1, "Integer") for c in range(len(costs))]
        self.cost = pulp.lpSum(cost * x for cost, x in zip(costs, self.chosen, strict=True))
        self.covered: Any = 0
        if budget is None:
            for row in dict.fromkeys(rows):
                self.require(self._count(row) >= 1)
        else:
            self.require(pulp.lpSum(self.chosen) <= budget)
            self.covered = pulp.lpSum(rows.count(row) * self.meets(row) for row in dict.fromkeys(rows))

    def _count(self, row: Row) -> Any:
        return pulp.lpSum(self.chosen[column] for column in sorted(row))

    def require(self, constraint: Any) -> None:
        self._problem += constraint

    def meets(self, row: Row) -> Any:
        """Returns a variable that can be 1 only if a chosen column covers the row."""
        self._indicators += 1
        variable = self._problem.add_variable(f"y{self._indicators}", 0, 1, "Integer")
        self.require(variable <= self._count(row))
        return variable

    def minimise(self, objective: Any) -> tuple[list[int] | None, bool]:
        """Returns the best columns that were found, if any, and whether they are proved optimal."""
        self._problem.setObjective(objective)
        self._problem.solve(pulp.HiGHS(msg=False, timeLimit=self._seconds, gapRel=0, gapAbs=0, threads=1))
        solver = self._problem.solverModel
        if solver.getInfo().primal_solution_status != highspy.SolutionStatus.kSolutionStatusFeasible:
            return None, False
        columns = [column for column, x in enumerate(self.chosen) if (x.value() or 0) > 0.5]
        return columns, solver.getModelStatus() == highspy.HighsModelStatus.kOptimal
