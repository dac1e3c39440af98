"""The result of auditing several checkers on the same variants."""

from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType

from mutkern.model import Status
from mutkern.report.schema.base import Count, Intervals, Number
from mutkern.report.schema.entries import Entry, Variant, Witness
from mutkern.report.schema.run import Run
from mutkern.report.schema.scores import Counts, Silenced
from mutkern.report.schema.timing import Timing


class CheckerScore(Struct, kw_only=True):
    """One checker's row in a comparison."""

    name: str
    hash: str
    seconds: Annotated[float, Meta(ge=0, le=1e30)]
    families: dict[str, Counts]
    intervals: Intervals | None
    rejected_originals: list[str]
    uncalled_originals: list[str] | UnsetType = UNSET  # set only if there are any
    unjudged: dict[str, Count] = {}  # for each reason, the faults that the checker could not be run on
    timing: Timing | UnsetType = UNSET  # set if the checker is a timer


class SharedVariant(Variant, kw_only=True):
    """A fault or a control that every checker of a comparison has judged."""

    witness: Witness | None
    severity: Number | None
    rejected_by: list[str]

    def entry_of(self, checker: str) -> Entry:
        """Returns this variant with the status that one checker gave it."""
        rejected, accepted = (
            (Status.FALSE_KILL, Status.ACCEPTED) if self.benign else (Status.DETECTED, Status.MISSED)
        )
        fields = {name: getattr(self, name) for name in Variant.__struct_fields__}
        return Entry(
            **fields, severity=self.severity, status=rejected if checker in self.rejected_by else accepted
        )


class Comparison(Run, kw_only=True):
    """The result of auditing several checkers on the same variants. It is stored as comparison.json."""

    complete: bool
    checkers: Annotated[list[CheckerScore], Meta(min_length=1)]
    unusable: dict[str, str]  # for each checker that has no score, the reason
    not_common: list[str]
    silenced: Silenced | UnsetType = UNSET  # set only if any variant is
    variants: list[SharedVariant]
