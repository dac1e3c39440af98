"""Confidence intervals: how far the detection rate of a sample may be from that of all mutants."""

import collections
from collections.abc import Sequence

from mutkern.model import FAMILIES, FAULTS, Status
from mutkern.report import odds
from mutkern.report.schema import ALL, Entry, Intervals

_RESAMPLES = 2000


def intervals(mutants: Sequence[Entry], with_undecided: bool = False) -> Intervals:
    """Returns the 95% interval, in percent, of each family and of all families together."""
    counted = (*FAULTS, *[Status.UNDECIDED] * with_undecided)
    faults = [mutant for mutant in mutants if mutant.status in counted]
    groups = {family: [fault for fault in faults if fault.family == family] for family in FAMILIES}
    return {name: _interval(group) for name, group in (groups | {ALL: faults}).items() if group}


def _interval(faults: Sequence[Entry]) -> list[float]:
    """Bootstraps over source lines, because the faults of one line tend to get the same verdict."""
    import numpy as np

    lines = collections.defaultdict(list)
    for fault in faults:
        lines[fault.file, fault.line].append(fault.status is Status.DETECTED)
    hits, sizes = np.array([(sum(found), len(found)) for _, found in sorted(lines.items())]).T
    if len(set(hits / sizes)) == 1:  # all resamples would be equal, and the interval would have no width
        ends = odds.interval(round(len(lines) * hits[0] / sizes[0]), len(lines))
    else:
        random = np.random.RandomState(0)  # unlike the newer generators, it is the same in every NumPy
        picks = (random.randint(len(lines), size=len(lines)) for _ in range(_RESAMPLES))
        ends = np.quantile([hits[pick].sum() / sizes[pick].sum() for pick in picks], [0.025, 0.975]).tolist()
    return [round(100 * end, 2) for end in ends]
