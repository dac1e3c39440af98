"""The schema's version, the bounded numbers that all its types use, and the conversion to JSON."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from mutkern.files import Json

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
