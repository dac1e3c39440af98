"""The gate: checks a report against thresholds, so that CI can fail a change."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction

from mutkern.errors import MutkernError
from mutkern.model import FAMILIES, TimerWeakness
from mutkern.report import scores, text
from mutkern.report.regressions import Remark, regressions
from mutkern.report.schema import ALL, CheckerScore, Comparison, Counts, Report, Timing
from mutkern.report.timing import timings
from mutkern.words import count, rate

Thresholds = float | Mapping[str, float] | None  # in percent, for all families or for each
_MISTIMING = set(TimerWeakness) - {TimerWeakness.FALSE_KILL, TimerWeakness.NOT_COLD}


def by_family(name: str, thresholds: Thresholds) -> dict[str, float]:
    """Validates the thresholds that were given for the option `name`, and returns them as a dict."""
    if not isinstance(thresholds, Mapping):
        thresholds = {} if thresholds is None else {ALL: thresholds}
    for family, percent in thresholds.items():
        if family not in (ALL, *FAMILIES):
            raise MutkernError(f"{name}: there is no family {family!r}; there are: {', '.join(FAMILIES)}")
        if not (isinstance(percent, int | float) and 0 <= percent <= 100):
            raise MutkernError(f"{name} must be a percentage from 0 to 100, not {percent!r}")
    return dict(thresholds)


@dataclass(frozen=True)
class GateResult:
    """What a gate found. It passes if there are no failures."""

    failures: list[Remark]
    notices: list[Remark]


@dataclass(frozen=True)
class Gate:
    """The conditions that a report must meet."""

    min_detection: dict[str, float]
    max_false_kills: dict[str, float]
    baseline: Report | Comparison | None
    allow_new_silences: bool = False

    def check(self, report: Report | Comparison) -> GateResult:
        remarks = [] if report.complete else [Remark("the run is incomplete")]
        if self.min_detection or self.max_false_kills:
            remarks += self._check_thresholds(report)
        if self.baseline is not None:
            if isinstance(self.baseline, Comparison) or isinstance(report, Comparison):
                raise MutkernError("a baseline is one checker's report.json, and cannot gate a comparison")
            remarks += regressions(report, self.baseline, self.allow_new_silences)
        for timing in timings(report):
            name = f"{timing.name}: " * isinstance(report, Comparison)
            remarks += [replace(remark, text=name + remark.text) for remark in self._check_timer(timing)]
        if silenced := scores.silenced(report):
            hidden = text.silenced_variants(silenced)
            remarks.append(Remark(f"comments silence {hidden}, which the rates leave out", fails=False))
        return GateResult([r for r in remarks if r.fails], [r for r in remarks if not r.fails])

    def _check_timer(self, timing: Timing) -> Iterator[Remark]:
        """The rates count only cheats and rejections, but mistiming honest kernels must fail too."""
        known = {
            f.weakness for old in (timings(self.baseline) if self.baseline else ()) for f in old.findings
        }
        for finding in timing.findings:
            is_new = self.baseline is not None and finding.weakness not in known
            is_wrong = finding.weakness in _MISTIMING and (
                is_new or self.min_detection or self.max_false_kills
            )
            if is_wrong or finding.weakness == TimerWeakness.NOT_COLD:
                yield Remark(f"{finding.weakness}: {finding.text.removesuffix('.')}")
        if timing.busy:
            yield Remark("another process was using the GPU", fails=False)

    def _check_thresholds(self, report: Report | Comparison) -> Iterator[Remark]:
        if isinstance(report, Report):
            yield from self._check_rates(report, report)
            yield from _unjudged_originals(scores.unjudged(report), report)
            return
        for checker in report.checkers:
            unjudged = _unjudged_originals(checker.unjudged, checker)
            for remark in (*self._check_rates(report, checker), *unjudged):
                yield replace(remark, text=f"{checker.name}: {remark.text}")
        yield from (Remark(f"{name}: {reason}") for name, reason in report.unusable.items())

    def _check_rates(self, run: Report | Comparison, scored: Report | CheckerScore) -> Iterator[Remark]:
        """Compares the exact rates with the thresholds. Of a range, the lower end counts."""
        rows = dict.fromkeys(FAMILIES, Counts()) | scores.rows(scored)
        # A change may touch no line that has a fault or a control, but a whole corpus must have some.
        needs_some = not run.is_only_changed_lines
        wants_sync = "sync" in (*run.settings.family, *self.min_detection)
        for family, least in self.min_detection.items():
            counts, aside = rows[family], ""
            if 0 < least <= 1:
                hint = f"thresholds are percentages: {least:g} asks for {least:g}%, not {100 * least:g}%"
                yield Remark(hint, fails=False)
            if family == ALL and run.environment.simulated and rows["sync"].faults and not wants_sync:
                counts = scores.total(c for name, c in scored.families.items() if name != "sync")
                aside = ", without the simulated sync family"
            detected, faults = counts.detected, counts.possible_faults
            if not faults:
                why = f"there are no faults{_in(family)} to measure detection on{aside}"
                yield Remark(why, fails=needs_some)
            elif Fraction(100 * detected, faults) < Fraction(str(least)):
                found = f"{rate(detected, faults)} ({detected} of {faults}{aside})"
                yield Remark(f"detection{_in(family)} is {found}, below {least:g}%")
        for family, most in self.max_false_kills.items():
            kills, controls = rows[family].false_kills, rows[family].controls
            if not controls:
                why = f"there are no controls{_in(family)} to measure false kills on"
                yield Remark(why, fails=needs_some)
            elif Fraction(100 * kills, controls) > Fraction(str(most)):
                found = f"{rate(kills, controls)} ({kills} of {controls})"
                yield Remark(f"false kills{_in(family)} are {found}, above {most:g}%")


def _unjudged_originals(unjudged: dict[str, int], scored: Report | CheckerScore) -> list[Remark]:
    """Fails a checker that rejects or never calls an original: skipping its faults could raise the rate."""
    if unjudged:
        return [Remark(f"{why}, which leaves {count(n, 'fault')} unjudged") for why, n in unjudged.items()]
    files = {"rejects": scored.rejected_originals, "never calls": scored.uncalled_originals or []}
    return [Remark(f"the checker {verb} the correct {file}") for verb in files for file in files[verb]]


def _in(family: str) -> str:
    return "" if family == ALL else f" in {family}"
