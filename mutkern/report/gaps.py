"""Words for the code that got no mutant."""

import collections
from collections.abc import Sequence

from mutkern.model import GapReason
from mutkern.report.schema import Gap
from mutkern.words import count, listed

TITLES = {
    GapReason.UNPARSED: "Regions that could not be parsed, and may lack mutants",
    GapReason.NO_RULE: "Functions in which no rule applies",
    GapReason.MACRO: "Macros, whose bodies are not mutated",
    GapReason.HOST_CODE: "C++ functions of the host, which are not mutated",
}
_NOUNS = {
    GapReason.UNPARSED: "unparsed region",
    GapReason.NO_RULE: "function",
    GapReason.MACRO: "macro",
    GapReason.HOST_CODE: "host function",
}


def count_gaps(gaps: Sequence[Gap]) -> list[str]:
    """Returns one sentence with the number of each kind, unless there is no gap."""
    numbers = collections.Counter(_NOUNS[gap.reason] for gap in gaps)
    return [f"Code without mutants: {listed([count(n, noun) for noun, n in numbers.items()])}."] * bool(gaps)


def describe_gaps(gaps: Sequence[Gap], most: int | None = None) -> list[str]:
    """Returns a sentence for each reason, which names up to `most` of its places."""
    sentences = []
    for reason, title in TITLES.items():
        if places := [_place(gap) for gap in gaps if gap.reason is reason]:
            rest = len(places) - len(shown := places[:most])
            more = f", and {rest} more in report.json" if rest else ""
            sentences.append(f"{title} ({len(places)}): {', '.join(shown)}{more}.")
    return sentences


def _place(gap: Gap) -> str:
    lines = f"{gap.line}-{gap.last_line}" if gap.last_line > gap.line else gap.line
    return f"{gap.file}:{lines}" + (f" ({gap.name})" if gap.name else "")
