"""The solver against brute force."""

import itertools
import random

import pytest

from mutkern.cover import solve


def matrix(seed):
    chance = random.Random(seed)
    columns = range(chance.randint(3, 9))
    rows = [frozenset(c for c in columns if chance.random() < 0.3) for _ in range(chance.randint(1, 16))]
    costs = [chance.choice((1.0, 1.0, 2.5, 7.0)) if seed % 2 else 1.0 for _ in columns]
    bonuses = {frozenset(chance.sample(columns, 2)): chance.randint(1, 3) for _ in range(4)}
    return rows, costs, bonuses


@pytest.mark.parametrize("budget", [None, 1, 2])
def test_the_answer_equals_brute_force(budget):
    for seed in range(40):
        rows, costs, bonuses = matrix(seed)

        def quality(columns, rows=rows, costs=costs, bonuses=bonuses):
            covered = sum(not row.isdisjoint(columns) for row in rows)
            bonus = sum(weight for row, weight in bonuses.items() if not row.isdisjoint(columns))
            return covered, 0 if budget else -sum(costs[column] for column in columns), bonus

        sizes = range((budget or len(costs)) + 1)
        best = max(
            quality(subset) for size in sizes for subset in itertools.combinations(range(len(costs)), size)
        )
        answer = solve(rows, costs, budget, bonuses)
        assert answer.optimal and quality(answer.columns) == best, seed


@pytest.mark.parametrize(("allowance", "columns"), [(0, (0,)), (2, (0, 2)), (9, (0, 1, 2))])
def test_an_allowance_goes_to_the_best_bonuses_and_to_nothing_else(allowance, columns):
    bonuses = {frozenset({1}): 1.0, frozenset({2}): 2.0}
    assert (
        solve([frozenset({0})], [1.0] * 4, None, bonuses, [0.1] * 4, allowance=allowance).columns == columns
    )


def test_it_beats_the_greedy_answer():
    # The third column covers most rows, but the first two are needed anyway.
    rows = [frozenset(row) for row in ({0}, {0, 2}, {0, 2}, {1}, {1, 2}, {1, 2})]
    assert solve(rows, [1.0] * 3).columns == (0, 1)


def test_out_of_time_it_still_covers_and_says_that_nothing_is_proved():
    chance = random.Random(0)
    rows = [frozenset(chance.sample(range(300), 12)) for _ in range(1500)]
    answer = solve(rows, [1.0] * 300, seconds=1e-6)
    assert not answer.optimal
    assert all(not row.isdisjoint(answer.columns) for row in rows) and len(answer.columns) < 100
