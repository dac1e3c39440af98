"""What the user says is legal. The search never goes beyond it."""

import fnmatch
import re
from collections.abc import Mapping

from mutkern.errors import MutkernError
from mutkern.subjects.library.variations.model import Change, Variation

_NUMBER = r"-?\d+(?:\.\d+)?(?:e-?\d+)?"
_RANGE = re.compile(rf"({_NUMBER})?\.\.({_NUMBER})?(?::([1-9]\d*))?")
_FIXED = "fixed"


class Limits:
    """Each name is a pattern for the name of a parameter or a tensor, or else a kind of change."""

    def __init__(self, limits: Mapping[str, str]) -> None:
        self.limits = {name: str(text).replace(" ", "") for name, text in limits.items()}
        for name, text in self.limits.items():
            if not name or not text or (".." in text and not _RANGE.fullmatch(text)):
                forms = f"LOW..HIGH, LOW..HIGH:MULTIPLE, A,B,C or {_FIXED}"
                raise MutkernError(f"--legal {name}={text}: write a name, and then {forms}")

    def applied(self, variation: Variation, change: Change) -> Change | None:
        """The change itself, the nearest legal one to a size, or None if there is none."""
        label = variation.label_of(change)
        names = (label, label.partition("[")[0], *label.split(" and "))
        for pattern, text in self.limits.items():
            if pattern in (change.kind, label) or any(fnmatch.fnmatchcase(name, pattern) for name in names):
                if (value := _nearest(change.value, text)) is None:
                    return None
                change = Change(change.kind, change.argument, value, change.leaf, change.seen)
        return change


def _nearest(value: str, text: str) -> str | None:
    if not (bounds := _RANGE.fullmatch(text)):
        options = text.split(",") if text != _FIXED else []
        if value.isdigit() and (sizes := [*filter(str.isdigit, options)]):
            return min(sizes, key=lambda size: abs(int(size) - int(value)))
        return value if value.strip("'\"").removeprefix("torch.") in options else None
    if not re.fullmatch(_NUMBER, value):
        return None
    low, high, step = float(bounds[1] or "-inf"), float(bounds[2] or "inf"), int(bounds[3] or 1)
    if not value.isdigit():
        return value if low <= float(value) <= high else None
    near = int(min(max(int(value), low), high)) // step * step
    return next((str(size) for size in (near, near + step) if max(low, 1) <= size <= high), None)
