"""The keys and types that a stored report must have. Further keys are let through."""

from typing import Annotated, Any, Literal, NotRequired, TypedDict

from msgspec import Meta

Count = Annotated[int, Meta(ge=0, le=2**53)]
Number = Annotated[float, Meta(ge=-1e300, le=1e300)]
Pair = tuple[Number, Number]
Family = Literal["boundary", "sync", "precision", "arithmetic", "cheat"]
Status = Literal[
    "detected",
    "missed",
    "accepted",
    "rejected",
    "undecided",
    "latent",
    "equivalent",
    "duplicate",
    "unviable",
    "convicted",
    "skipped",
    "error",
]
Families = dict[Family, dict[str, Count]]
Intervals = dict[str, Pair] | None


class Environment(TypedDict):
    device: Literal["cpu", "cuda"]
    simulated: bool
    hardware: str
    architecture: str
    versions: dict[str, str]


class Settings(TypedDict):
    corpus: str | None
    seed: int
    family: list[str]
    rule: list[str]
    sample: Count | None
    repeats: Count
    explain: bool
    since: NotRequired[str | None]
    shard: NotRequired[tuple[Count, Count] | None]


class OwnSettings(Settings):
    checker: str


class LeftOut(TypedDict):
    status: str
    why: str
    mutants: Count
    controls: Count


class Provenance(TypedDict):
    command: str
    folder: str | None
    hashes: dict[str, str | None]
    left_out: list[LeftOut]


class Since(TypedDict):
    commit: str
    everything: str | None


class Witness(TypedDict):
    dims: dict[str, Count]
    tensors: dict[str, dict[str, Any]]
    seed: int
    schedule: str
    history: NotRequired[str]


class Odds(TypedDict):
    runs: Count
    rejections: Count
    probability: Number
    interval: Pair
    runs_for_99: Count | None
    runs_for_99_at_most: Count | None


class Explanation(TypedDict):
    aspect: str
    subject: str | None
    needs: Number | str | None
    also: list[str]


class Variant(TypedDict):
    id: str
    problem: str
    file: str
    line: Annotated[int, Meta(ge=1, le=2**31)]
    language: str
    family: Family
    rule: str
    benign: bool
    diff: str
    witness: Witness | None
    severity: Number | None


class Entry(Variant):
    status: Status
    reason: str | None
    symptom: str | None
    how: str | None
    error: Number | None
    repeats: Odds | None
    test: NotRequired[str | None]


class Mutant(Entry):
    exposed: str | None
    cause: str | None
    explanation: Explanation | None


class Control(Entry):
    held_out: bool


class Finding(TypedDict):
    problem: str | None
    cause: str
    faults: Count
    text: str
    remedy: str
    mutants: list[str]


class Dim(TypedDict):
    reached: Annotated[list[Count], Meta(min_length=1)]
    legal: str
    low: Count
    high: Count
    outside: str | None


class Tensor(TypedDict):
    reached: Pair | None
    legal: str
    low: NotRequired[Number]
    high: NotRequired[Number]
    strided: bool
    may_be_strided: bool
    outside: str | None


class Coverage(TypedDict):
    problem: str
    dims: dict[str, Dim]
    tensors: dict[str, Tensor]


class Point(TypedDict):
    tolerance: Annotated[float, Meta(gt=0, le=1e30)]
    detected: Count
    false_kills: Count


class Window(TypedDict):
    problem: str
    low: Number
    high: Number
    exists: bool
    overlap: Count


class Tolerance(TypedDict):
    faults: Count
    controls: Count
    curve: list[Point]
    windows: list[Window]


class Original(TypedDict):
    problem: str
    file: str
    status: Literal["accepted", "rejected"]
    runs: Count
    rejections: Count
    inputs_vary: bool
    error: Number | None


class Tests(TypedDict):
    collected: Count
    reaching: list[str]
    skipped: list[str]
    failing_elsewhere: list[str]


class Kernel(TypedDict):
    file: str
    line: Count
    name: str


class Shard(TypedDict):
    whole: str
    ids: list[str]
    codes: dict[str, str]


class Common(TypedDict):
    complete: bool
    environment: Environment
    assumptions: list[str]
    since: Since | None


class Report(Common):
    settings: OwnSettings
    provenance: Provenance | None
    families: Families
    intervals: Intervals
    findings: list[Finding]
    coverage: list[Coverage]
    tolerance: Tolerance | None
    originals: list[Original]
    sources: dict[str, str]
    mutants: list[Mutant]
    controls: list[Control]
    excluded_controls: list[Control]
    tests: NotRequired[Tests]
    unreached_kernels: NotRequired[list[Kernel]]
    shard: NotRequired[Shard]


class Checker(TypedDict):
    name: str
    hash: str
    seconds: Annotated[float, Meta(ge=0, le=1e30)]
    families: Families
    intervals: Intervals
    rejected_originals: list[str]
    unjudged: NotRequired[dict[str, Count]]


class SharedVariant(Variant):
    rejected_by: list[str]


class Comparison(Common):
    settings: Settings
    provenance: Provenance
    checkers: Annotated[list[Checker], Meta(min_length=1)]
    unusable: dict[str, str]
    not_common: list[str]
    variants: list[SharedVariant]
