"""The types of verify.json."""

from __future__ import annotations

import math
from typing import Any

from msgspec import UNSET, Struct, UnsetType, field

from mutkern.model import CandidateVerdict, FaultKind, Obstacle, Symptom
from mutkern.report.schema.base import Count, Number
from mutkern.report.schema.entries import Witness
from mutkern.report.schema.run import Environment

VERIFY_SCHEMA, FILE = 1, "verify.json"


def as_number(value: float) -> float | str:
    """JSON has no NaN or infinity, so those become "nan", "inf" and "-inf"."""
    return value if math.isfinite(value) else repr(value)


class CandidateWitness(Witness, kw_only=True):
    sizes: dict[str, Count] = field(default_factory=dict)  # the constants of a KernelBench problem
    get_inputs: bool = False  # that function drew the tensors, apart from any that `tensors` names


class InputSummary(Struct, kw_only=True):
    name: str
    shape: list[Count]
    strides: list[Count]
    least: float | str | None
    most: float | str | None

    @classmethod
    def of(cls, name: str, x: Any) -> InputSummary:
        ends = (x if x.itemsize > 1 else x.float()).aminmax() if x.numel() else ()
        least, most = [as_number(float(end)) for end in ends] if ends else (None, None)
        return cls(name=name, shape=list(x.shape), strides=list(x.stride()), least=least, most=most)


class WorstElement(Struct, kw_only=True):
    """The element of an output that is furthest off. Errors are relative to the largest expected element."""

    name: str
    index: list[Count]
    expected: float | str
    actual: float | str
    error: Number | None
    limit: Number


class Place(Struct, kw_only=True):
    """A line at which the simulator saw a stray access or a race."""

    kind: str
    file: str
    line: Count
    text: str
    detail: str
    other_line: Count | None = None


class Verified(Struct, kw_only=True):
    """The result for one candidate. docs/verify.md describes the fields."""

    candidate: str
    verdict: CandidateVerdict = CandidateVerdict.PASSED
    symptom: Symptom | None = None
    kind: FaultKind | None = None
    obstacle: Obstacle | None = None
    detail: str = ""
    message: str = ""
    witness: CandidateWitness | None = None
    inputs: list[InputSummary] = field(default_factory=list)
    outputs: list[WorstElement] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)
    reproducer: str | None = None
    reproducer_needs_mutkern: bool = False  # for `launch`, and for nothing else
    inputs_tried: Count = 0
    tried: list[str] = field(default_factory=list)
    stated_size: bool = False
    uses_kernel: bool = True
    notes: list[str] = field(default_factory=list)
    seconds: Number = 0.0
    build_seconds: Number = 0.0


class VerifiedShard(Struct, kw_only=True):
    """Shard K of N has every Nth candidate, from the Kth on."""

    index: Count
    count: Count
    candidates: Count  # of the whole run
    hashes: dict[str, str]  # of what all shards have in common


class Verification(Struct, kw_only=True):
    schema: int = VERIFY_SCHEMA
    environment: Environment
    results: list[Verified]
    shard: VerifiedShard | UnsetType = UNSET
