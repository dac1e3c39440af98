"""Finds the Triton functions that a kernel calls, from the names in its code."""

import types
from collections.abc import Iterator
from typing import Any

from triton.runtime.jit import JITFunction


def with_helpers(kernel: Any) -> list[Any]:
    found = [kernel]
    for function in found:
        names = {name for code in _with_nested(function.fn.__code__) for name in code.co_names}
        values = [function.fn.__globals__.get(name) for name in names]
        values += [cell.cell_contents for cell in function.fn.__closure__ or ()]
        values += [vars(m).get(n) for m in values if isinstance(m, types.ModuleType) for n in names]
        for value in values:
            value = getattr(value, "value", value) if type(value).__name__ == "constexpr" else value
            if isinstance(value, JITFunction) and not any(value is known for known in found):
                found.append(value)
    return found


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)
