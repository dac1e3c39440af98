"""The types of a report and of a comparison. JSON is only their serialisation; docs/report.md lists the keys.

A field that is `UNSET` has no key in the JSON, whereas None is written as null. Both are false in a
condition. The bounds on numbers are checked when a stored report is read, and not when a struct is built.
Sequences are lists, never tuples, so that `to_json` gives exactly what `json.load` would read back.
"""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import replace

from mutkern.files import Json
from mutkern.model import Aspect, Cause, GapReason, Place, Reason, Rejection, Status, Symptom

SCHEMA = 1
ALL = "all"  # stands for all families together, wherever a family is named

Count = Annotated[int, Meta(ge=0, le=2**53)]
Number = Annotated[float, Meta(ge=-1e300, le=1e300)]
Pair = Annotated[list[Number], Meta(min_length=2, max_length=2)]  # a lower and an upper end
Intervals = dict[str, Pair]  # 95% intervals in percent, for each family and for "all"


def to_json(value: Struct) -> Json:
    """Turns a struct into plain dicts, lists, strings and numbers, which is what the public API returns."""
    data: Json = msgspec.to_builtins(value)
    return data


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


class Odds(Struct, kw_only=True):
    """How often a checker rejected one variant in repeated runs, and how many runs catch it reliably."""

    runs: Count
    rejections: Count
    probability: Number
    interval: Pair
    runs_for_99: Count | None
    runs_for_99_at_most: Count | None


class ValueEdit(Struct, frozen=True):
    """New values for some elements of an input, drawn evenly from `low` to `high`."""

    tensor: str
    place: Place
    low: str  # as text, since JSON has no infinity
    high: str


class Remedy(Struct, kw_only=True, omit_defaults=True):
    """A change to a checker that has been tried on one variant. docs/causes.md describes the fields."""

    input: Count = 0  # the number of the checker's input that is changed. With 0, it is for all of them
    is_witness: bool = False  # instead, the fault's witness is added
    dims: dict[str, Count] = {}
    choices: dict[str, str] = {}
    values: list[ValueEdit] = []
    layouts: dict[str, str] = {}
    schedule: str = ""  # the ordinary one
    history: str = ""
    earlier_calls: Count = 0
    guarded: bool = False
    # The errors of the fault and of the worst correct variant, if a tolerance is to tell them apart.
    error: Number | None = None
    noise: Number | None = None


class Explanation(Struct, kw_only=True):
    """The details of why a checker missed one fault, or rejected one control."""

    aspect: Aspect
    subject: str | None  # the tensor, dimension or output that it is about
    # The size, value or pattern of the subject at which the fault shows.
    needs: Annotated[int, Meta(ge=-(2**62), le=2**62)] | Number | str | None
    also: list[str]  # what else must change: a `Cause`, then a space and its subject if it has one
    remedy: Remedy | UnsetType | None = UNSET  # version 0.1.0 tried none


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


class Environment(Struct, kw_only=True):
    """The device and the software on which an audit ran."""

    device: Literal["cpu", "cuda"]
    simulated: bool
    hardware: str
    architecture: str
    versions: dict[str, str]


class Settings(Struct, kw_only=True):
    """The options that an audit ran with."""

    checker: str | UnsetType = UNSET  # a comparison has none
    preset: bool | UnsetType = UNSET  # a library's report has none
    corpus: str | None
    seed: int
    family: list[str]
    rule: list[str]
    sample: Count | None
    stratify: bool = False
    since: str | None = None
    repeats: Count
    explain: bool
    shard: Annotated[list[Count], Meta(min_length=2, max_length=2)] | None = None  # K and N of --shard K/N
    # Only a library's report has these three.
    mutate: list[str] | UnsetType = UNSET
    pytest_args: list[str] | UnsetType = UNSET
    precision: str | UnsetType = UNSET


class LeftOut(Struct, kw_only=True):
    """How many variants are outside the rates for one reason."""

    status: Status
    why: str
    mutants: Count
    controls: Count


class Silenced(Struct, kw_only=True, frozen=True):
    """How many variants are outside the rates because of comments in the source."""

    mutants: Count
    controls: Count


class Provenance(Struct, kw_only=True):
    """What is needed to repeat an audit, and to tell whether two audits had the same inputs."""

    command: str
    folder: str | None
    hashes: dict[str, str | None]
    left_out: list[LeftOut] = []  # `scores.assemble` fills it


class Since(Struct, kw_only=True):
    """The commit that --since named."""

    commit: str
    everything: str | None  # a changed file that made it necessary to audit every line


class Original(Struct, kw_only=True):
    """What the checker said of one unchanged implementation."""

    problem: str
    file: str
    status: Status  # FALSE_KILL if every run rejected it, and SKIPPED if no run called and accepted it
    runs: Count
    rejections: Count
    inputs_vary: bool
    error: Number | None


class DimCoverage(Struct, kw_only=True):
    """The sizes that a checker gave to one dimension, and the sizes that are legal."""

    reached: Annotated[list[Count], Meta(min_length=1)]
    legal: str
    # These three are None for a library, which declares no legal sizes.
    low: Count | None = None
    high: Count | None = None
    tile: Count | None = None
    outside: str | None = None  # how the checker left the legal range, if it did


class TensorCoverage(Struct, kw_only=True):
    """The values and layouts that a checker gave to one tensor, and those that are legal."""

    reached: Annotated[list[float], Meta(min_length=2, max_length=2)] | None  # the least and greatest
    legal: str
    low: Number | UnsetType = UNSET
    high: Number | UnsetType = UNSET
    strided: bool
    may_be_strided: bool
    outside: str | None
    special: list[str] | UnsetType = UNSET  # the legal infinities or NaN that it held


class ChoiceCoverage(Struct, kw_only=True):
    """The options that a checker took for an argument, a dtype or an optional input, and the legal ones."""

    reached: list[str]
    legal: list[str]


class Coverage(Struct, kw_only=True):
    """The inputs that a checker tried on one problem, or on one function of a library."""

    problem: str
    dims: dict[str, DimCoverage]
    tensors: dict[str, TensorCoverage]
    choices: dict[str, ChoiceCoverage] | UnsetType = UNSET
    outside: str | UnsetType = UNSET  # sizes that the problem's `where` does not allow


class UnpassedArgument(Struct, kw_only=True):
    """An optional argument of a library's function that has its default in every call."""

    file: str
    line: Count
    function: str
    name: str


class Tests(Struct, kw_only=True):
    """What a library's tests did on the unchanged code."""

    collected: Count
    reaching: list[str]
    skipped: list[str]
    failing_elsewhere: list[str]
    calls: Count
    unpassed_arguments: list[UnpassedArgument] | UnsetType = UNSET
    needs: str | UnsetType = UNSET  # the GPU that the simulator had to report, so that they would run


class UnreachedKernel(Struct, kw_only=True):
    """A kernel of a library that no test launches."""

    file: str
    line: Count
    name: str


class Gap(Struct, kw_only=True):
    """A function or macro without a mutant, or a region that could not be parsed."""

    file: str
    line: Count
    last_line: Count
    name: str
    reason: GapReason


class Shard(Struct, kw_only=True):
    """What a merge needs to know about one shard."""

    whole: str  # a digest of the ids in all shards
    ids: list[str]
    codes: dict[str, str]  # for each id, a digest of the compiled code, which duplicates share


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


class Finding(Struct, kw_only=True):
    """A group of missed faults that have the same cause, and the remedy for it."""

    problem: str | None
    cause: Cause
    aspect: Aspect | None
    subject: str | None
    faults: Count
    text: str
    remedy: str
    tried: bool | UnsetType = UNSET  # on each of these faults. Otherwise the remedy is only a hint
    mutants: list[str]


class FalseKillFinding(Struct, kw_only=True):
    """A group of false kills that have the same cause, and the remedy for it."""

    problem: str
    cause: Cause
    subject: str | None
    text: str
    remedy: str
    tried: bool
    controls: list[str]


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


class Run(Struct, kw_only=True):
    """The fields that a report and a comparison share."""

    schema: int = SCHEMA
    environment: Environment
    settings: Settings
    provenance: Provenance
    assumptions: list[str] = []
    since: Since | None = None

    @property
    def is_only_changed_lines(self) -> bool:
        return self.since is not None and not self.since.everything


class Head(Run, kw_only=True):
    """The part of a report that is not about one variant, and does not follow from the variants."""

    originals: list[Original]
    coverage: list[Coverage]
    gaps: list[Gap] | UnsetType = UNSET
    # Only a library's report has these three.
    tests: Tests | UnsetType = UNSET
    unreached_kernels: list[UnreachedKernel] | UnsetType = UNSET
    autotune: dict[str, dict[str, str]] | UnsetType = UNSET
    sources: dict[str, str] = {}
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
        return len({original.problem for original in self.originals}) > 1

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
