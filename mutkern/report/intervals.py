"""How far the rate of a sample may be from that of the whole corpus."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from mutkern.files import Json
from mutkern.model import FAMILIES, FAULTS
from mutkern.report import odds

_RESAMPLES = 2000


def intervals(mutants: Sequence[Json], with_undecided: bool = False) -> dict[str, list[float]]:
    """95%, in percent, for each family and for all."""
    counted = (*FAULTS, *(["undecided"] * with_undecided))
    faults = [mutant for mutant in mutants if mutant["status"] in counted]
    groups = {family: [fault for fault in faults if fault["family"] == family] for family in FAMILIES}
    return {name: _interval(own) for name, own in (groups | {"all": faults}).items() if own}


def _interval(faults: Sequence[Json]) -> list[float]:
    """The faults of one line tend to share their fate, so it is lines that are resampled."""
    import numpy as np

    lines = collections.defaultdict(list)
    for fault in faults:
        lines[fault["file"], fault["line"]].append(fault["status"] == "detected")
    hits, sizes = np.array([(sum(own), len(own)) for _, own in sorted(lines.items())]).T
    if len(set(hits / sizes)) == 1:  # every resample would be the same, which proves no certainty
        ends = odds.interval(round(len(lines) * hits[0] / sizes[0]), len(lines))
    else:
        draws = np.random.RandomState(0)  # unlike the newer generators, it is the same in every NumPy
        picks = (draws.randint(len(lines), size=len(lines)) for _ in range(_RESAMPLES))
        ends = np.quantile([hits[pick].sum() / sizes[pick].sum() for pick in picks], [0.025, 0.975]).tolist()
    return [round(100 * end, 2) for end in ends]
