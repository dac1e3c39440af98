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
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mutkern.model import Symptom
from mutkern.private_api import (
    active_torch_modes,
    count_dispatch_modes,
    default_device_of,
    set_active_torch_modes,
)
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
_WITH_CLASSES = ("triton", "mutkern")
_ABSENT = object()


@dataclass
class Changes:
    """A candidate's patches and settings of torch. They are in force only during its own calls."""

    patches: list[tuple[Any, str, Any]] = field(default_factory=list)
    dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    device: torch.device | None = None


@contextlib.contextmanager
def guarded(own: Changes) -> Iterator[None]:
    """A context for one call. Afterwards, `own` has what the candidate has changed so far."""
    before, dtype = [dict(vars(owner)) for owner in _WATCHED], torch.get_default_dtype()
    is_recording, modes, process = torch.is_grad_enabled(), active_torch_modes(), os.getpid()
    for owner, name, value in own.patches:
        setattr(owner, name, value)
    torch.set_default_dtype(own.dtype)
    if own.device:
        torch.set_default_device(own.device)
    try:
        yield
    finally:
        if os.getpid() != process:  # a forked child would go on with the search, and fork again
            os._exit(0)
        own.patches = [p for owner, old in zip(_WATCHED, before, strict=True) for p in _restore(owner, old)]
        own.dtype, own.device = torch.get_default_dtype(), default_device_of(torch.zeros)
        if own.device:
            set_active_torch_modes([])
            torch.set_default_device(None)
        set_active_torch_modes(modes)
        torch.set_default_dtype(dtype)
        torch.set_grad_enabled(is_recording)
        use_full_precision()
    for owner, name, _ in own.patches:
        if name in _COMPARISONS:
            detail = f"it replaces {owner.__name__}.{name}, with which checkers compare"
            raise Misbehaved(Symptom.TAMPERING, detail)


def _restore(owner: Any, old: dict[str, Any]) -> list[tuple[Any, str, Any]]:
    # A module gains attributes as it is used. A class gains them only by a patch of what it inherits.
    is_class = isinstance(owner, type)
    changed = [
        (owner, name, x)
        for name, x in vars(owner).items()
        if old.get(name, _ABSENT if is_class else x) is not x and callable(x)
    ]
    for _, name, _ in changed:
        setattr(owner, name, old[name]) if name in old else delattr(owner, name)
    return changed


def use_full_precision() -> None:
    """Keeps torch's own operators out of TF32, in the reference and in the candidate alike."""
    with contextlib.suppress(RuntimeError):  # the candidate has used the newer flags, and its worker retires
        torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.benchmark = False
        torch.set_float32_matmul_precision("highest")


def _process_state() -> dict[Any, Any]:
    state: dict[Any, Any] = {}
    for path, module in list(sys.modules.items()):
        if _PUBLIC.fullmatch(path):
            package, members = path.partition(".")[0], list(getattr(module, "__dict__", {}).items())
            state |= {(path, name): id(x) for name, x in members if package == "mutkern" or callable(x)}
            classes = [x for _, x in members if package in _WITH_CLASSES and issubclass(type(x), type)]
            state |= {(id(kind), name): id(x) for kind in classes for name, x in vars(kind).items()}
    layers = (kind for kind in vars(torch.nn).values() if isinstance(kind, type))
    state |= {kind: id(getattr(kind, "forward", None)) for kind in layers}
    flags = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_inference_mode_enabled(),
        [torch.is_autocast_enabled(device) for device in ("cpu", "cuda")],
        sys.float_info.min / 2 > 0,  # unless denormals are flushed
        count_dispatch_modes(),
        sys.getrecursionlimit(),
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
