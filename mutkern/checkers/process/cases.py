"""Describes a pytest case as the call that it is, so that it can be made again with other arguments."""

import inspect
import math
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest
import torch
from torch.overrides import TorchFunctionMode

from mutkern.checkers.process.events import CaseSeen

_DRAWS = (torch.randn, torch.rand, torch.ones, torch.zeros, torch.empty)
_MOST_ELEMENTS = 2**31  # a varied size that a test uses for two axes can give more


class OperationCounter(TorchFunctionMode):
    """Ends a varied case whose Python loops have grown too long. Unlike seconds, this is repeatable."""

    def __init__(self, limit: int | None) -> None:
        super().__init__()
        self.number, self._limit = 0, limit

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.number += 1
        if self.number == self._limit:
            pytest.skip("it takes too long")
        if self._limit and func in _DRAWS and args:
            shape = args[0] if isinstance(args[0], tuple | list) else args
            if all(isinstance(size, int) for size in shape) and math.prod(shape) > _MOST_ELEMENTS:
                pytest.skip("its tensors are too large")
        return func(*args, **(kwargs or {}))


def describe_case(item: pytest.Function) -> CaseSeen | None:
    """Returns None for a test that is not written out in the file that pytest found it in."""
    code = getattr(inspect.unwrap(item.function), "__code__", None)
    if code is None or Path(code.co_filename).resolve() != item.path.resolve():
        return None
    names = vars(item.module)
    params = item.callspec.params if hasattr(item, "callspec") else {}
    direct = {name: value for name, value in params.items() if item.funcargs.get(name, item) is value}
    outer = (mark for node, mark in item.iter_markers_with_node("parametrize") if node is not item)
    marks = (name for name, value in names.items() if isinstance(value, pytest.MarkDecorator))
    return CaseSeen(
        path=item.path.resolve(),
        function=code.co_qualname,
        arguments=tuple((name, _source_of(value, names)) for name, value in direct.items()),
        inherited=tuple(name for mark in outer if mark.args for name in parameter_names(mark.args[0])),
        marks=tuple(name for name in marks if names[name].name != "parametrize"),
    )


def parameter_names(names: Any) -> list[str]:
    """Reads the first argument of `parametrize`."""
    return [name.strip() for name in names.split(",") if name.strip()] if isinstance(names, str) else [*names]


def _source_of(value: Any, names: Mapping[str, Any]) -> str | None:
    """An expression that has this value in a module with these global names, if one can be found."""
    if type(value) is float and not math.isfinite(value):
        return f'float("{value}")'
    if type(value) in (type(None), bool, int, float, str):
        return repr(value)
    if isinstance(value, torch.dtype):
        return str(value)
    if isinstance(value, torch.device):
        return f'torch.device("{value}")'
    if type(value) in (tuple, list, dict, torch.Size):
        pairs = value.items() if isinstance(value, dict) else ((item,) for item in value)
        parts = [[_source_of(part, names) for part in pair] for pair in pairs]
        if not any(None in pair for pair in parts):
            inner = ", ".join(": ".join(map(str, pair)) for pair in parts)
            if isinstance(value, tuple):
                return f"({inner}{',' * (len(parts) == 1)})"
            return f"[{inner}]" if isinstance(value, list) else f"{{{inner}}}"
    for name, known in names.items():
        if known is value and name.isidentifier():
            return name
    own = getattr(value, "name", None) or getattr(value, "__name__", None)
    owners = (name for name, known in names.items() if isinstance(known, ModuleType | type))
    found = (name for name in owners if isinstance(own, str) and vars(names[name]).get(own) is value)
    return next((f"{name}.{own}" for name in found if name.isidentifier()), None)
