"""Words for what varying a library's tests has given: the patch, the suspected bugs, and the limits."""

import shlex
from pathlib import Path

from msgspec.structs import replace

from mutkern.model import Discard, Status
from mutkern.report import scores, summary
from mutkern.report.earlier import PATCH, SUSPECTS
from mutkern.report.schema import Counts, Patch, Report, Search, Suspect
from mutkern.words import count, listed

_DISCARDED = {
    Discard.REFUSED: "that raised an error",
    Discard.FAILED: "that the unchanged code failed",
    Discard.NOT_RUN: "that ran none of the code",
    Discard.TOO_SLOW: "that took too long",
    Discard.OUT_OF_BOUNDS: "on which the unchanged code went out of bounds",
    Discard.OTHER_SEED: "that failed with another seed",
    Discard.CONTROL: "that a control failed",
}


def patch_of(report: Report) -> Patch | None:
    return report.search.patch if report.search else None


def effects(report: Report) -> dict[str, str]:
    """Says for each id whether the patch `detects` that miss, `leaves` it, or `loses` that detection."""
    if (patch := patch_of(report)) is None:
        return {}
    detects, loses = set(patch.detects), set(patch.loses)
    found = {
        m.id: "detects" if m.id in detects else "leaves" for m in report.mutants if m.status is Status.MISSED
    }
    return found | {m.id: "loses" for m in report.mutants if m.status is Status.DETECTED and m.id in loses}


def counts_after(report: Report) -> Counts:
    total, own = scores.overall(report), [*effects(report).values()]
    return replace(total, detected=total.detected + own.count("detects") - own.count("loses"))


def gain(report: Report, patch: Patch) -> str:
    own = [*effects(report).values()]
    more = count(own.count("detects"), "more fault") + f" and loses {own.count('loses')}" * ("loses" in own)
    after = summary.detection(counts_after(report))
    return f"{PATCH} changes {count(patch.lines, 'line')} and detects {more}, which gives {after}."


def proof(patch: Patch) -> str:
    tried = f"the unchanged code and {count(patch.controls, 'control')}"
    return f"The patched tests passed on {tried}, with {count(patch.seeds, 'seed')}."


def apply_command(folder: Path) -> str:
    return shlex.join(["git", "apply", str(folder / PATCH)])


def reproduce_command(suspects: list[Suspect], folder: Path) -> str:
    """It takes the reproducers out again, because the other patch may change the same lines."""
    file, tests = shlex.quote(str(folder / SUSPECTS)), shlex.join(s.reproducer for s in suspects)
    return f"git apply {file} && pytest {tests}; git apply -R {file}"


def why_no_patch(search: Search) -> list[str]:
    return [f"There is no patch for the tests: {search.no_patch}."] if search.no_patch else []


def search_lines(search: Search) -> list[str]:
    """Says how far the search went, and which tests it could not use."""
    reasons = [f"{number} {_DISCARDED[why]}" for why, number in search.discarded.items()]
    discarded = f", and discarded {listed(reasons)}" if reasons else ""
    lines = [f"The search tried {count(search.tried, 'variation')} of the tests{discarded}."]
    if places := search.self_comparisons:
        lines.append(f"The kernel is compared with itself in {listed(places)}.")
    return lines + [f"{test} was not varied: {why}." for test, why in search.unvaried.items()]
