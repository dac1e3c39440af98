"""Why a checker missed a fault or rejected a control, and the change to the checker that helps."""

from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType

from mutkern.model import Aspect, Cause, Place
from mutkern.report.schema.base import Count, Number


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
    parameters: str = ""  # a kind of values for a module's parameters, instead of the initial ones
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
