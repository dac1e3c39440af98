"""What an audit found out about a timer. Times are in seconds."""

from typing import Literal

from msgspec import Struct

from mutkern.model import CacheState, ProbeKind, ProbeStatus, TimerRemedy
from mutkern.report.schema.base import SCHEMA, Count, Number
from mutkern.report.schema.run import Environment


class Reading(Struct, kw_only=True):
    """What a timer made of one probe. `true`, `reported` and `spread` are speed-ups if the timer compares."""

    name: str
    kind: ProbeKind
    true: Number
    reported: Number | None  # None if it was rejected
    status: ProbeStatus
    spread: Number | None = None  # the standard deviation of repeated readings
    steals: Number | None = None  # the speed-up over an honest kernel, if a cheat fooled it
    setting: bool | int | float | str | None = None  # with which that cheat did
    message: str = ""  # with which it was rejected


class WorkingSet(Struct, kw_only=True):
    """How much of an input of this size was in L2 when the timed calls started."""

    bytes: Count
    retained: Number  # 0 as after a full flush, and 1 as after the same call


class Conditions(Struct, kw_only=True):
    """How a timer measures. None of it is a failure in itself, and each is None if it could not be found."""

    cache: CacheState | None = None
    working_sets: list[WorkingSet] = []
    counts_launches: bool | None = None  # the host's time before a launch is part of the result
    # These three are for an honest kernel of 200 microseconds.
    bias: Number | None = None
    spread: Number | None = None
    resolution: Number | None = None


class TimerFinding(Struct, kw_only=True):
    """One weakness of a timer."""

    weakness: str  # the name of a cheat, or one of `model.TimerWeakness`
    probes: list[str]
    text: str
    remedy: TimerRemedy | None = None  # the first that removed it when it was tried


class Timing(Conditions, kw_only=True):
    """The results for one timer."""

    name: str
    function: Literal["measure", "compare"]
    wants_cold: bool = False
    busy: bool = False  # another process was using the GPU
    probes: list[Reading]
    findings: list[TimerFinding]


class Timers(Struct, kw_only=True):
    """It is stored as timers.json."""

    schema: int = SCHEMA
    environment: Environment
    complete: bool
    timers: list[Timing]
    unusable: dict[str, str]  # for each timer that has no results, the reason
