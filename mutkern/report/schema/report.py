"""The whole result of auditing one checker."""

from msgspec import UNSET, Struct, UnsetType, field

from mutkern.model import Status
from mutkern.report.schema.base import Count, Intervals, Number
from mutkern.report.schema.coverage import Coverage, Gap, Tests, UnreachedKernel
from mutkern.report.schema.entries import Entry
from mutkern.report.schema.explanations import FalseKillFinding, Finding
from mutkern.report.schema.run import Run
from mutkern.report.schema.scores import Counts, Tolerance
from mutkern.report.schema.timing import Timing
from mutkern.report.schema.variations import Search


class Original(Struct, kw_only=True):
    """What the checker said of one unchanged implementation."""

    problem: str
    file: str
    status: Status  # FALSE_KILL if every run rejected it, and SKIPPED if no run called and accepted it
    runs: Count
    rejections: Count
    inputs_vary: bool
    error: Number | None


class Shard(Struct, kw_only=True):
    """What a merge needs to know about one shard."""

    whole: str  # a digest of the ids in all shards
    ids: list[str]
    codes: dict[str, str]  # for each id, a digest of the compiled code, which duplicates share


class Head(Run, kw_only=True):
    """The part of a report that is not about one variant, and does not follow from the variants."""

    originals: list[Original]
    coverage: list[Coverage]
    gaps: list[Gap] | UnsetType = UNSET
    # Only a library's report has these three.
    tests: Tests | UnsetType = UNSET
    unreached_kernels: list[UnreachedKernel] | UnsetType = UNSET
    autotune: dict[str, dict[str, str]] | UnsetType = UNSET
    search: Search | UnsetType = UNSET  # set if a library's tests were varied
    timing: Timing | UnsetType = UNSET  # set if the checker is a timer
    sources: dict[str, str] = field(default_factory=dict)
    shard: Shard | UnsetType = UNSET

    @property
    def counts_undecided(self) -> bool:
        """Whether a survivor that was not shown wrong may be a fault, which makes the detection rate a range.

        This holds for a library, because it declares no legal inputs that could be searched for a witness.
        """
        return bool(self.tests)

    @property
    def has_severities(self) -> bool:
        """Whether detected faults have a severity. Early library reports have neither it nor originals."""
        return bool(self.originals)

    @property
    def has_several_problems(self) -> bool:
        return any(original.problem != self.originals[0].problem for original in self.originals)

    @property
    def reference(self) -> str:
        """Names what the `error` of an entry was measured against. A library has no float64 reference."""
        return "the unchanged kernel" if self.tests else "float64"

    @property
    def rejected_originals(self) -> list[str]:
        return [original.file for original in self.originals if original.status is Status.FALSE_KILL]

    @property
    def uncalled_originals(self) -> list[str]:
        return [original.file for original in self.originals if original.status is Status.SKIPPED]


class Report(Head, kw_only=True):
    """The result of auditing one checker. It is stored as report.json."""

    complete: bool
    families: dict[str, Counts]
    intervals: Intervals | None = None
    detection_range: list[Number | None] | UnsetType = UNSET
    findings: list[Finding]
    false_kill_findings: list[FalseKillFinding] | UnsetType = UNSET
    tolerance: Tolerance | None
    mutants: list[Entry]
    controls: list[Entry]
    excluded_controls: list[Entry]

    @property
    def entries(self) -> list[Entry]:
        return [*self.mutants, *self.controls, *self.excluded_controls]

    @property
    def verdicts(self) -> dict[str, Entry]:
        """Maps each id to the entry that has its verdict. A duplicate has that of the variant it repeats."""
        entries = {entry.id: entry for entry in self.entries}
        return {id: entries.get(entry.duplicate_of or id, entry) for id, entry in entries.items()}
