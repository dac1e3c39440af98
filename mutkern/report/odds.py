"""Statistics for a checker that rejects a kernel only in some of its runs."""

import math

from mutkern.report.schema import Odds

_CONFIDENCE = 0.95
_WANTED = 0.99


def odds(rejections: int, runs: int) -> Odds:
    low, high = interval(rejections, runs)
    return Odds(
        runs=runs,
        rejections=rejections,
        probability=rejections / runs,
        interval=[low, high],
        runs_for_99=runs_needed(rejections / runs),
        runs_for_99_at_most=runs_needed(low),
    )


def interval(successes: int, trials: int) -> tuple[float, float]:
    """Returns the 95% Clopper-Pearson interval of a probability. It is valid for rare events too."""
    return _lower_bound(successes, trials), 1 - _lower_bound(trials - successes, trials)


def chance_of_fall(before: Odds, after: Odds) -> float:
    """Fisher's one-sided test: how likely so few rejections `after` are, with the same probability."""
    runs, rejections = before.runs + after.runs, before.rejections + after.rejections
    ways = (
        math.comb(after.runs, k) * math.comb(before.runs, rejections - k) for k in range(after.rejections + 1)
    )
    return sum(ways) / math.comb(runs, rejections)


def runs_needed(probability: float) -> int | None:
    """Returns how many independent runs are needed for a 99% chance of at least one rejection."""
    if probability in (0, 1):
        return 1 if probability else None
    return math.ceil(math.log(1 - _WANTED) / math.log1p(-probability) - 1e-9)


def _lower_bound(successes: int, trials: int) -> float:
    if not successes:
        return 0.0
    counts = range(successes, trials + 1)
    ways = [math.lgamma(trials + 1) - math.lgamma(k + 1) - math.lgamma(trials - k + 1) for k in counts]
    low, high = 0.0, 1.0
    for _ in range(40):
        p = (low + high) / 2
        terms = (
            w + k * math.log(p) + (trials - k) * math.log1p(-p) for k, w in zip(counts, ways, strict=True)
        )
        low, high = (p, high) if sum(map(math.exp, terms)) < (1 - _CONFIDENCE) / 2 else (low, p)
    return low
