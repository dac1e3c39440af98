"""The inputs that a checker tried, and the code that no test or no mutant reached."""

from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType

from mutkern.model import GapReason
from mutkern.report.schema.base import Count, Number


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
