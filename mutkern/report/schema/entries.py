"""One variant and its results."""

from collections.abc import Iterable
from typing import Annotated, Any

from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import replace

from mutkern.model import Cause, Reason, Rejection, Status, Symptom
from mutkern.report.schema.base import Count, Number, Pair
from mutkern.report.schema.explanations import Explanation
from mutkern.report.schema.variations import TestWitness


class Witness(Struct, kw_only=True):
    """The recipe for an input on which a variant is wrong. docs/witnesses.md describes the fields."""

    dims: dict[str, Count]
    tensors: dict[str, dict[str, Any]]
    seed: int
    schedule: str
    history: str | UnsetType = UNSET
    earlier_calls: Count | UnsetType = UNSET
    needs_gpu: str | UnsetType = UNSET
    poison: str | UnsetType = UNSET
    choices: dict[str, str] | UnsetType = UNSET
    parameters: str | UnsetType = UNSET


class Odds(Struct, kw_only=True):
    """How often a checker rejected one variant in repeated runs, and how many runs catch it reliably."""

    runs: Count
    rejections: Count
    probability: Number
    interval: Pair
    runs_for_99: Count | None
    runs_for_99_at_most: Count | None


class Variant(Struct, kw_only=True):
    """A mutant or a control, and where it is. `mutkern list` gives these fields alone."""

    id: str
    problem: str
    file: str
    line: Annotated[int, Meta(ge=1, le=2**31)]
    language: str
    family: Annotated[str, Meta(pattern="^(boundary|sync|precision|arithmetic|cheat)$")]
    rule: str
    benign: bool
    diff: str


class Entry(Variant, kw_only=True):
    """A variant with its results."""

    status: Status
    reason: str | None = None  # a sentence for people. No logic may depend on it
    reason_code: Reason | None = None  # set if the variant is outside the rates
    duplicate_of: str | None = None  # the id of the variant that has the same code
    witness: Witness | None = None
    severity: Number | None = None
    symptom: Symptom | None = None
    inputs_tried: Count = 0
    inputs_discarded: Count | UnsetType = UNSET  # how many of those, if the search discarded any
    # Only controls have these two.
    held_out: bool | UnsetType = UNSET
    changes_bits: bool | UnsetType = UNSET
    # An audit sets these three for every entry. `mutkern witness` runs no checker, and leaves them out.
    how: Rejection | UnsetType | None = UNSET
    error: Number | UnsetType | None = UNSET
    repeats: Odds | UnsetType | None = UNSET
    # An audit sets these three for mutants, and the last two for a false kill that it has explained.
    exposed: Symptom | UnsetType | None = UNSET
    cause: Cause | UnsetType | None = UNSET
    explanation: Explanation | UnsetType | None = UNSET
    # Only a library's entries have these two.
    test: str | UnsetType | None = UNSET
    tests_run: Count | UnsetType = UNSET
    variation: TestWitness | UnsetType = UNSET  # set for a miss that a variation of a test shows

    @property
    def varies(self) -> bool:
        """Whether the checker rejected it in some of its runs, and accepted it in others."""
        return bool(self.repeats and 0 < self.repeats.rejections < self.repeats.runs)

    def set_aside(self, code: Reason, sentence: str) -> "Entry":
        """Returns a copy that is outside the rates for this reason."""
        return replace(self, status=code.status(self.benign), reason_code=code, reason=sentence)

    def values(self, names: Iterable[str]) -> list[Any]:
        """Returns the named fields as a row of a table, with None for those that are not set."""
        return [None if (value := getattr(self, name)) is UNSET else value for name in names]
