"""Groups the false kills of a report by their cause, and says what to do about each group."""

import collections
from collections.abc import Sequence

from mutkern.model import UNBOUNDED, Cause, Status, by_problem
from mutkern.report import remedies
from mutkern.report.schema import Entry, FalseKillFinding, Head, Window
from mutkern.report.tolerance import errors
from mutkern.words import count, listed

_TEXTS = {
    Cause.TIES: "The checker requires one answer in {subject}, where ties allow several",
    Cause.ROUNDING: "The tolerance is below the errors that another order of sums or roundings makes",
    Cause.NOISY_REFERENCE: "The reference is so noisy that even the correctly rounded answer fails",
    Cause.ILLEGAL_INPUT: "{subject} leaves the legal domain, where a correct kernel may do anything",
    Cause.OTHER: "The outputs have the original's bits, so the checker judges something else, or is flaky",
}
TOO_TIGHT = (Cause.ROUNDING, Cause.NOISY_REFERENCE)  # the causes that a looser tolerance removes
_ROOM = 2.0  # between the worst error that was seen and the tolerance


def false_kill_findings(
    controls: Sequence[Entry], faults: Sequence[Entry], head: Head, windows: Sequence[Window]
) -> list[FalseKillFinding]:
    groups = collections.defaultdict(list)
    for control in controls:
        if control.cause in _TEXTS and (found := control.explanation):
            groups[control.problem, control.cause, found.subject or "", bool(found.remedy)].append(control)
    findings, own_faults = [], by_problem(faults)
    for (problem, cause, subject, tried), group in sorted(groups.items(), key=lambda g: (-len(g[1]), g[0])):
        rules = [rule for rule, _ in collections.Counter(control.rule for control in group).most_common(3)]
        rejected = f"{count(len(group), 'control')} ({'such as ' * (len(group) > len(rules))}{listed(rules)})"
        if cause in TOO_TIGHT:
            own = [window for window in windows if window.problem == problem]
            remedy = _tolerance(group, own_faults[problem], own, head)
        else:
            remedy = _other_remedy(cause, subject, problem, head)
        finding = FalseKillFinding(
            problem=problem,
            cause=cause,
            subject=subject or None,
            text=f"{_TEXTS[cause].format(subject=subject)}. That rejects {rejected}.",
            remedy=remedy,
            tried=tried,
            controls=[control.id for control in group],
        )
        findings.append(finding)
    return findings


def loosened(group: Sequence[Entry], windows: Sequence[Window]) -> float | None:
    """Returns the tolerance that accepts these controls, if one was tried. `windows` has their problem's."""
    tried = [c.explanation.remedy.noise or 0 for c in group if c.explanation and c.explanation.remedy]
    seen = [window.low for window in windows if window.low < UNBOUNDED]
    return _ROOM * max(*tried, *seen, 1e-16) if tried else None


def _tolerance(group: Sequence[Entry], faults: Sequence[Entry], windows: Sequence[Window], head: Head) -> str:
    if (tolerance := loosened(group, windows)) is None:
        size = (
            f" They differ from {head.reference} by up to {max(errors(group)):.1e}." if errors(group) else ""
        )
        return f"Compute the reference in float64, and loosen the tolerance.{size}"
    lost = sum(error <= tolerance for error in errors(f for f in faults if f.status is Status.DETECTED))
    return remedies.compare_at(tolerance) + f" Up to {count(lost, 'detected fault')} may then pass." * (
        lost > 0
    )


def _other_remedy(cause: Cause, subject: str, problem: str, head: Head) -> str:
    if cause is Cause.TIES:
        return f"Compare what {subject} selects, as `compare_by` does. {remedies.ACCURATE} does that for you."
    if cause is Cause.OTHER:
        return "Read the checker's message in the list of false kills. `--repeats N` shows whether it varies."
    covered = [c.tensors.get(subject) or c.dims.get(subject) for c in head.coverage if c.problem == problem]
    legal = "".join(f" ({entry.legal})" for entry in covered if entry)
    return f"Drop the inputs on which {subject} is not legal{legal}, or widen the problem's domain."
