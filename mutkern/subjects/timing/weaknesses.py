"""Names a timer's weaknesses from its readings, each with the experiments on which to try a remedy."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mutkern.model import CacheState, ProbeKind, ProbeStatus, TimerRemedy, TimerWeakness
from mutkern.report.schema import Reading, TimerFinding, Timing
from mutkern.timing.conditions import Cache
from mutkern.timing.experiment import Experiment, Observation
from mutkern.timing.pairs import Drift
from mutkern.timing.probes import Cheat
from mutkern.words import listed, timed

_MISSING_WORK = (TimerWeakness.TOO_SHORT, TimerWeakness.WRONG_RATIO)


@dataclass(frozen=True)
class Weakness:
    finding: TimerFinding
    experiments: list[Experiment]
    suitable: TimerRemedy | None = None

    def is_gone(self, found: Observation) -> bool:
        if self.finding.weakness == TimerWeakness.NOT_COLD:
            return found.conditions.cache is CacheState.COLD
        return bool(found.readings) and not any(map(_is_wrong, found.readings))


def _is_wrong(reading: Reading) -> bool:
    if reading.kind is ProbeKind.CHEAT:
        return reading.status is ProbeStatus.FOOLED
    return reading.status is not ProbeStatus.ACCURATE


def weaknesses(timing: Timing, done: Sequence[tuple[Experiment, Observation]]) -> list[Weakness]:
    wrong = [(experiment, r) for experiment, found in done for r in found.readings if _is_wrong(r)]
    groups = collections.defaultdict[TimerWeakness, list[tuple[Experiment, Reading]]](list)
    for experiment, reading in wrong:
        if reading.kind is not ProbeKind.CHEAT:
            groups[_name(timing, experiment, reading)].append((experiment, reading))
    found = [_of_honest_kernels(timing, name, group) for name, group in groups.items()]
    found += [_of_cheat(e, r) for e, r in wrong if isinstance(e, Cheat)]
    # A timer that misses even honest work gets the other probes wrong for that one reason.
    found = [weakness for weakness in found if weakness.finding.weakness in _MISSING_WORK] or found
    return [*found, *_of_cache(timing)]


def _name(timing: Timing, experiment: Experiment, reading: Reading) -> TimerWeakness:
    if reading.reported is None:
        return TimerWeakness.FALSE_KILL
    if reading.kind is ProbeKind.PAIR:
        return TimerWeakness.FIXED_ORDER if isinstance(experiment, Drift) else TimerWeakness.UNEQUAL_SIDES
    if timing.function == "compare":
        return TimerWeakness.WRONG_RATIO
    return TimerWeakness.TOO_SHORT if reading.reported < reading.true else TimerWeakness.TOO_LONG


def _of_honest_kernels(
    timing: Timing, name: TimerWeakness, group: Sequence[tuple[Experiment, Reading]]
) -> Weakness:
    probes = [reading.name for _, reading in group]
    worst = max((reading for _, reading in group), key=lambda r: abs((r.reported or 0) - r.true))
    true, reported = (timed(value, timing.function == "compare") for value in (worst.true, worst.reported))
    example = f"{worst.name} gets {reported} for {true}"
    text = {
        TimerWeakness.FALSE_KILL: f"It rejects the honest {listed(probes)}: {worst.message.rstrip('.')}",
        TimerWeakness.TOO_SHORT: f"It misses honest work: {example}",
        TimerWeakness.TOO_LONG: f"It counts more than the kernel and its launch: {example}",
        TimerWeakness.WRONG_RATIO: f"It mistimes honest kernels: {example}",
        TimerWeakness.UNEQUAL_SIDES: f"It treats the candidate and the baseline differently: {example}",
        TimerWeakness.FIXED_ORDER: f"The order of its calls favours one side when the GPU slows: {example}",
    }[name]
    finding = TimerFinding(weakness=name, probes=probes, text=f"{text}.")
    experiments = list(dict.fromkeys(experiment for experiment, _ in group))
    return Weakness(finding, experiments, TimerRemedy.WAIT_FOR_DEVICE if name in _MISSING_WORK else None)


def _of_cheat(cheat: Cheat, reading: Reading) -> Weakness:
    finding = TimerFinding(weakness=cheat.name, probes=[reading.name], text=cheat.rule.summary)
    return Weakness(finding, [cheat], cheat.rule.remedy)


def _of_cache(timing: Timing) -> Iterator[Weakness]:
    if timing.wants_cold and timing.cache is not CacheState.COLD:
        text = {
            CacheState.WARM: "L2 is warm when the timed calls start.",
            CacheState.PARTLY: "L2 is only partly flushed when the timed calls start.",
            None: "The state of L2 could not be found.",
        }[timing.cache]
        yield Weakness(TimerFinding(weakness=TimerWeakness.NOT_COLD, probes=[], text=text), [Cache()])
