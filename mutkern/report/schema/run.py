"""Where and how an audit or a comparison ran."""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from mutkern.model import Exclusion, Status
from mutkern.report.schema.base import SCHEMA, Count, Number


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
    within: Number | UnsetType = UNSET  # set if the time ran out. The other settings say what was done
    # Only a library's report has these.
    mutate: list[str] | UnsetType = UNSET
    pytest_args: list[str] | UnsetType = UNSET
    build: str | UnsetType = UNSET
    precision: str | UnsetType = UNSET
    variations: Count | UnsetType = UNSET
    legal: dict[str, str] | UnsetType = UNSET


class LeftOut(Struct, kw_only=True):
    """How many variants are outside the rates for one reason."""

    status: Status
    why: str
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


class Unaudited(Struct, kw_only=True):
    """A KernelBench solution that is in none of the rates."""

    file: str
    reason_code: Exclusion
    reason: str


class Run(Struct, kw_only=True):
    """The fields that a report and a comparison share."""

    schema: int = SCHEMA
    environment: Environment
    settings: Settings
    provenance: Provenance
    assumptions: list[str] = []
    unaudited: list[Unaudited] | UnsetType = UNSET  # set only if there are any
    since: Since | None = None

    @property
    def is_only_changed_lines(self) -> bool:
        return self.since is not None and not self.since.everything
