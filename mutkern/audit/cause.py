"""Why a checker missed a fault."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Cause:
    """docs/causes.md lists the names, and the aspects of each."""

    name: str
    aspect: str = ""
    subject: str = ""  # the tensor or dimension that it is about
    needs: float | str | None = None  # a size, value or pattern of the subject at which the fault shows
    also: tuple[str, ...] = ()  # what else has to change with it

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Cause:
        return replace(cls(**data), also=tuple(data["also"]))
