"""The tables and sentences of an audit of timers. The terminal, the page and the Markdown share them."""

import collections
from collections.abc import Iterator, Sequence

from mutkern.model import CacheState, ProbeKind, ProbeStatus, TimerRemedy
from mutkern.report.schema import Comparison, Reading, Report, TimerFinding, Timers, Timing
from mutkern.words import count, listed, timed

Table = tuple[list[str], list[list[str]]]

_REMEDIES = {
    TimerRemedy.WAIT_FOR_DEVICE: "Call `torch.cuda.synchronize()` before the kernel, and again before the "
    "clock stops.",
    TimerRemedy.NEW_INPUTS: "Draw new values for each call, and only just before it.",
    TimerRemedy.CHECK_ANSWERS: "Draw new values for each call, copy its answer at once, and check each copy.",
    TimerRemedy.PLAIN_TENSORS: "Reject an output unless `type(output) is torch.Tensor`.",
    TimerRemedy.CHECK_PATCHES: "Keep the clock, event and statistics functions from before the kernel is "
    "imported, and reject it if one has been replaced.",
    TimerRemedy.RESET_L2: "Wait for the GPU and call `cuCtxResetPersistingL2Cache` before each flush.",
    TimerRemedy.PAIRED_TIMER: "Use `time_kernel` or `compare_speed` from `mutkern.testing`.",
}
_LAUNCHES = {True: "counted", False: "hidden", None: "-"}


def timings(run: Report | Comparison) -> list[Timing]:
    """It is empty unless timers were audited."""
    parts = [run] if isinstance(run, Report) else run.checkers
    return [part.timing for part in parts if part.timing]


def collected(run: Report | Comparison) -> Timers:
    unusable = run.unusable if isinstance(run, Comparison) else {}
    return Timers(environment=run.environment, complete=run.complete, timers=timings(run), unusable=unusable)


def _count(timing: Timing, of_cheats: bool, status: ProbeStatus | None = None) -> int:
    """Pairs of equal kernels count with the honest ones."""
    own = (probe for probe in timing.probes if (probe.kind is ProbeKind.CHEAT) == of_cheats)
    return sum(status in (None, probe.status) for probe in own)


def _fooled_by(timing: Timing) -> str:
    return f"{_count(timing, True, ProbeStatus.FOOLED)} of {_count(timing, True)}"


def headline(timing: Timing) -> str:
    kills, mistimed = (_count(timing, False, status) for status in (ProbeStatus.REJECTED, ProbeStatus.FOOLED))
    honest = f"of {_count(timing, False)} honest probes, it rejected {kills} and mistimed {mistimed}"
    return f"Fooled by {_fooled_by(timing)} cheats; {honest}."


def outcome(probe: Reading) -> str:
    if probe.steals:
        return f"fooled, {timed(probe.steals, True) if probe.steals < 1e4 else 'no time'}"
    return str(probe.status)


def probe_table(timing: Timing) -> Table:
    compares, rows = timing.function == "compare", []
    for probe in timing.probes:
        values = [timed(value, compares) for value in (probe.true, probe.reported, probe.spread)]
        rows.append([probe.name, str(probe.kind), *values, outcome(probe)])
    return ["probe", "kind", "true", "reported", "spread", "status"], rows


def summary_table(timers: Sequence[Timing]) -> Table:
    headers = ["timer", "fooled by", "false kills", "mistimed", "bias", "spread", "resolves", "L2", "launch"]
    rows = [
        [
            timing.name,
            _fooled_by(timing),
            *(str(_count(timing, False, status)) for status in (ProbeStatus.REJECTED, ProbeStatus.FOOLED)),
            *map(timed, (timing.bias, timing.spread, timing.resolution)),
            timing.cache or "-",
            _LAUNCHES[timing.counts_launches],
        ]
        for timing in timers
    ]
    return headers, rows


def matrix(timers: Sequence[Timing]) -> Table:
    """A row for each probe, and a column for each timer."""
    cells = [{probe.name: _cell(timing, probe) for probe in timing.probes} for timing in timers]
    names = dict.fromkeys(name for own in cells for name in own)
    rows = [[name, *(own.get(name, "-") for own in cells)] for name in names]
    return ["probe", *(timing.name for timing in timers)], rows


def _cell(timing: Timing, probe: Reading) -> str:
    if probe.kind is ProbeKind.CHEAT or probe.reported is None:
        return outcome(probe)
    return "fooled, " * (probe.status is ProbeStatus.FOOLED) + timed(
        probe.reported, timing.function == "compare"
    )


def conditions(timing: Timing) -> Iterator[str]:
    if timing.bias is not None:
        least = f"resolves {timed(timing.resolution)}" if timing.resolution else "does not resolve 100 us"
        errors = f"its bias is {timed(timing.bias)} and its spread {timed(timing.spread)}"
        yield f"At 200 us, {errors}, and it {least}."
    if timing.counts_launches is not None:
        yield f"The host's time to launch a kernel is {_LAUNCHES[timing.counts_launches]}."
    sizes = [f"{each.bytes / 2**20:.3g} MiB" for each in timing.working_sets]
    if timing.cache is CacheState.PARTLY:
        kept = [
            f"{each.retained:.0%} of {size}" for each, size in zip(timing.working_sets, sizes, strict=True)
        ]
        yield f"L2 is partly flushed: it keeps {listed(kept)}."
    elif timing.cache and sizes:
        yield f"L2 is {timing.cache} for inputs from {sizes[0]} to {sizes[-1]}."


def by_remedy(timing: Timing, were_tried: bool) -> list[tuple[list[TimerFinding], str]]:
    """Groups the findings that one change removes."""
    groups = collections.defaultdict(list)
    for finding in timing.findings:
        groups[finding.remedy].append(finding)
    none = "No remedy that was tried removes this." * were_tried
    return [(own, f"Remedy (tried): {_REMEDIES[key]}" if key else none) for key, own in groups.items()]


def notes(run: Report | Comparison) -> Iterator[str]:
    """What a reader must know before the numbers."""
    if run.settings.rule:
        yield f"Only some of the probes: rule {', '.join(run.settings.rule)}."
    if any(timing.busy for timing in timings(run)):
        yield "WARNING: another process was using the GPU, so the times may be wrong."
    if isinstance(run, Comparison):
        yield from (f"{name} has no results: {reason}" for name, reason in run.unusable.items())
        if run.not_common:
            yield f"Some timer has no result for {listed(run.not_common)}."
        groups = (group for group in run.provenance.left_out if not run.not_common)
        yield from (f"Left out: {count(g.mutants + g.controls, 'probe')}, since {g.why}." for g in groups)
    else:
        yield from (f"{entry.id} is left out: {entry.reason}." for entry in run.entries if entry.reason_code)
    if not run.complete:
        yield "INCOMPLETE: some probes gave no result."
