"""Describes a call well enough to draft a problem from it."""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from mutkern.library import answers
from mutkern.library.calls import Call


def signature_of(frame: FrameType, call: Call) -> Callable[[Any], dict[str, Any]]:
    """Is called as the call begins, and its result with what the call returns."""
    code, module = frame.f_code, frame.f_globals["__name__"]
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    file = Path(code.co_filename).resolve()
    signature = {
        "path": str(file),
        "module": module,
        # The entry of sys.path that it was found under.
        "root": str(file.parents[module.count(".") + (file.stem == "__init__")]),
        "function": code.co_qualname,
        "positional": code.co_argcount,
        "arguments": {name: _describe(frame.f_locals[name], call.arguments.get(name)) for name in names},
    }

    def finish(result: Any) -> dict[str, Any]:
        outputs = dict(answers.arrays_in(result, "result"))
        outputs |= {name: x for name, x in call.arguments.items() if answers.digest(x) != call.digests[name]}
        forms = {label: {"shape": list(x.shape), "dtype": str(x.dtype)} for label, x in outputs.items()}
        return signature | {"outputs": forms, "epsilon": call.epsilon}

    return finish


def _describe(value: Any, tensor: torch.Tensor | None) -> dict[str, Any]:
    if tensor is not None:
        values = tensor.double()
        finite = values[values.isfinite()]
        return {
            "shape": list(tensor.shape),
            "dtype": str(tensor.dtype),
            "range": [float(end) for end in finite.aminmax()] if finite.numel() else [0.0, 0.0],
            "contiguous": tensor.is_contiguous(),
            "cupy": "cupy" in sys.modules and isinstance(value, sys.modules["cupy"].ndarray),
        }
    if isinstance(value, torch.autograd.function.FunctionCtx):
        return {"context": True}
    try:
        return {"text": repr(value if isinstance(value, torch.dtype) else ast.literal_eval(repr(value)))}
    except (ValueError, SyntaxError):
        return {"opaque": type(value).__name__}
