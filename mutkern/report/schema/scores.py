"""The counts behind the rates, and the tolerance curve."""

from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType

from mutkern.report.schema.base import Count, Number


class Counts(Struct, kw_only=True):
    """The numbers behind the rates, for one family or for all."""

    faults: Count = 0
    detected: Count = 0
    severe_faults: Count = 0
    severe_detected: Count = 0
    controls: Count = 0
    false_kills: Count = 0
    undecided: Count | UnsetType = UNSET  # set only where `Head.counts_undecided` holds

    @property
    def possible_faults(self) -> int:
        """The faults and the undecided survivors. This is the base of the lowest detection rate."""
        return self.faults + (self.undecided or 0)


class Silenced(Struct, kw_only=True, frozen=True):
    """How many variants are outside the rates because of comments in the source."""

    mutants: Count
    controls: Count


class Point(Struct, kw_only=True):
    """What one value of rtol = atol would detect, and how many controls it would reject."""

    tolerance: Annotated[float, Meta(gt=0, le=1e30)]
    detected: Count
    false_kills: Count


class Window(Struct, kw_only=True):
    """The tolerances that accept all correct variants of a problem, and reject all of its exposed faults."""

    problem: str
    low: Number
    high: Number
    exists: bool
    overlap: Count  # the faults whose error is no larger than `low`


class Tolerance(Struct, kw_only=True):
    """The tolerance curve: what other tolerances would have made of the answers that the checker got."""

    faults: Count
    controls: Count
    curve: list[Point]
    windows: list[Window]
