"""How a kernel or a reference is called, and where its outputs are afterwards.

An emitted checker holds a copy of these functions, so they may use nothing but torch.
"""

import enum
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch


def as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def call_with(
    function: Callable[..., Any], inputs: Mapping[str, Any], arguments: Mapping[str, Any], *first: Any
) -> Any:
    """Passes `arguments` by keyword. The inputs go by position, unless the function has their names too."""
    if not arguments:
        return function(*first, *inputs.values())
    keywords, scope = dict(arguments), getattr(inspect.unwrap(function), "__globals__", {})
    for name, value in arguments.items():
        # A module that was loaded twice has two copies of each enum, whose members are not equal.
        if isinstance(value, enum.Enum) and isinstance(own := scope.get(type(value).__name__), enum.EnumType):
            keywords[name] = own[value.name]
    try:
        has_names = inspect.signature(function).parameters.keys() >= inputs.keys()
    except ValueError:  # a function of a C++ extension has no signature
        has_names = False
    if has_names:
        return function(*first, **inputs, **keywords)
    return function(*first, *inputs.values(), **keywords)


def gather_outputs(result: Any, updated: Sequence[torch.Tensor | None]) -> tuple[Any, ...]:
    """Returns the outputs of a call. `updated` has for each output the input that holds it, or None.

    A kernel may return the inputs that it has updated or leave them out, and None for an absent output.
    """
    returned = [y for y in as_tuple(result) if y is not None]
    if len(returned) == len(updated):
        return tuple(y if x is None else x for x, y in zip(updated, returned, strict=True))
    places = {x.data_ptr() for x in updated if x is not None and x.numel()}
    new = [y for y in returned if not any(y is x for x in updated)]
    new = [y for y in new if not (isinstance(y, torch.Tensor) and y.data_ptr() in places)]
    if len(new) != sum(x is None for x in updated):
        return ()
    return tuple(new.pop(0) if x is None else x for x in updated)
