"""Choices: whatever has a few legal options, which are dtypes, arguments, and whether an input is given.

Recipes and reports name an option by its label, which is the Python that a caller would write.
"""

import ast
import enum
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import torch

Choices: TypeAlias = tuple[tuple[str, str], ...]  # the name of each choice, and the label of its option
Options: TypeAlias = Mapping[str, Any]  # by label; the first is the default

GIVEN, ABSENT = "given", "None"  # the labels of an optional input


def dtype_choice(tensor: str) -> str:
    """Returns the name of the choice of this input's dtype."""
    return f"{tensor}.dtype"


def label_of(value: Any) -> str:
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    return repr(value.item() if isinstance(value, np.generic) else value)


def can_be_option(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(item is None or type(item) in (bool, int, float, str) for item in value)
    return value is None or isinstance(value, bool | int | float | str | torch.dtype | enum.Enum)


def option_of(name: str, options: Options, label: str) -> Any:
    """Returns the value of a label. A checker may also pass a number or string that is not listed."""
    if label in options:
        return options[label]
    try:
        return ast.literal_eval(label)
    except (ValueError, SyntaxError):
        raise TypeError(f"{name} must be one of {', '.join(options)}, not {label[:60]}") from None


def is_set(value: Any) -> bool:
    """Tells whether an optional input is given, or whether a flag is on."""
    return isinstance(value, torch.Tensor | np.ndarray) or hasattr(value, "strides") or bool(value)
