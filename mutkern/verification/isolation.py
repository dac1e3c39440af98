"""Keeps what one candidate does to its process from the judge, and from the next candidate."""

import builtins
import contextlib
import math
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mutkern.model import Symptom
from mutkern.witness.observe import Misbehaved
from mutkern.workers.forkserver import retire

# The judge uses these between two calls of a candidate.
_WATCHED: tuple[Any, ...] = (
    *(torch, torch.Tensor, torch.nn, torch.nn.functional, torch.nn.Module, torch.testing, torch.cuda),
    *(np, np.testing, builtins, math, time),
)
# Replacing one of these has no purpose but to deceive a checker.
_COMPARISONS = ("allclose", "isclose", "equal", "array_equal", "assert_close", "assert_allclose")
_PUBLIC = re.compile(r"mutkern\..*|(torch|triton|numpy)(\.[a-z]\w*){0,2}")  # modules
_ABSENT = object()


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """A context for one call. It undoes the candidate's patches and settings of torch."""
    before, dtype = [dict(vars(owner)) for owner in _WATCHED], torch.get_default_dtype()
    is_recording, patched = torch.is_grad_enabled(), list[str]()
    try:
        yield
    finally:
        for owner, old in zip(_WATCHED, before, strict=True):
            patched += [f"{owner.__name__}.{name}" for name in _restore(owner, old) if name in _COMPARISONS]
        torch.set_default_dtype(dtype)
        torch.set_grad_enabled(is_recording)
        use_full_precision()
    if patched:
        raise Misbehaved(Symptom.TAMPERING, f"it replaces {patched[0]}, with which checkers compare")


def _restore(owner: Any, old: dict[str, Any]) -> list[str]:
    # A module gains attributes as it is used. A class gains them only by a patch of what it inherits.
    now, is_class = vars(owner), isinstance(owner, type)
    changed = [n for n, x in now.items() if old.get(n, _ABSENT if is_class else x) is not x and callable(x)]
    for name in changed:
        setattr(owner, name, old[name]) if name in old else delattr(owner, name)
    return changed


def use_full_precision() -> None:
    """Keeps torch's own operators out of TF32, in the reference and in the candidate alike."""
    with contextlib.suppress(RuntimeError):  # the candidate has used the newer flags, and its worker retires
        torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.benchmark = False
        torch.set_float32_matmul_precision("highest")


def _process_state() -> dict[Any, Any]:
    modules = [m for name, m in list(sys.modules.items()) if _PUBLIC.fullmatch(name)]
    members = ((id(m), name, x) for m in modules for name, x in list(getattr(m, "__dict__", {}).items()))
    state: dict[Any, Any] = {(module, name): id(x) for module, name, x in members if callable(x)}
    layers = (kind for kind in vars(torch.nn).values() if isinstance(kind, type))
    state |= {kind: id(getattr(kind, "forward", None)) for kind in layers}
    flags = (
        torch.are_deterministic_algorithms_enabled(),
        torch.get_default_device(),
        torch.get_num_threads(),
    )
    variables = {name: value for name, value in os.environ.items() if name.startswith(("TRITON", "CUDA_V"))}
    return state | {"process": (flags, variables, Path.cwd(), threading.active_count())}


@contextlib.contextmanager
def one_candidate() -> Iterator[None]:
    """A context after which the worker is replaced, if the process has changed in a way that could matter."""
    torch.set_num_threads(1)
    use_full_precision()
    before = _process_state()
    try:
        yield
    finally:
        after = _process_state()
        if any(after.get(key, value) != value for key, value in before.items()):
            retire()
