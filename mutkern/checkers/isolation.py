"""Gives every run of a checker the same start, in a worker that has run it before."""

import contextlib
import importlib
import os
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from mutkern.corpus.modules import local_imports
from mutkern.private_api import (
    reset_cupy_generators,
    seed_hypothesis,
    seed_numpy_entropy,
    set_deterministic_algorithms,
)

# Where a checker is likely to patch something, or to keep a note for its next run.
_WATCHED_MODULES = "builtins sys os time random math numpy numpy.random numpy.random.bit_generator"
_WATCHED_MODULES += " numpy.testing torch torch.testing torch.nn.functional mutkern"

_SETTINGS: tuple[tuple[Callable[[], Any], Callable[[Any], Any]], ...] = (
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    (lambda: torch.backends.cudnn.allow_tf32, lambda on: setattr(torch.backends.cudnn, "allow_tf32", on)),
    (torch.are_deterministic_algorithms_enabled, set_deterministic_algorithms),
    (lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
    (np.geterr, lambda old: np.seterr(**old)),
    (Path.cwd, os.chdir),
    (sys.getrecursionlimit, sys.setrecursionlimit),
)


@contextlib.contextmanager
def isolated(checker: Path, seed: int) -> Iterator[None]:
    """Reseeds every generator, and afterwards undoes what the checker changed in this process."""
    namespaces = [vars(importlib.import_module(name)) for name in _WATCHED_MODULES.split()]
    saved = [dict(namespace) for namespace in namespaces]
    settings, environment = [get() for get, _ in _SETTINGS], dict(os.environ)
    try:
        sys.argv = [str(checker)]
        reseed(seed)
        with warnings.catch_warnings(), local_imports(checker.parent):
            yield
    finally:
        for namespace, old in zip(namespaces, saved, strict=True):
            for name in namespace.keys() - old.keys():
                if not isinstance(namespace[name], ModuleType):  # a submodule, imported on first use
                    del namespace[name]
            namespace.update(old)
        torch.set_default_device(None)
        for (get, restore), old in zip(_SETTINGS, settings, strict=True):
            if not _still(get, old):
                restore(old)
        if os.environ != environment:
            os.environ.clear()
            os.environ.update(environment)


def _still(get: Callable[[], Any], old: Any) -> bool:
    try:
        return bool(get() == old)
    except (OSError, RuntimeError):  # the folder is gone, or torch's two TF32 interfaces were mixed
        return False


def reseed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed % 2**63)
    seed_numpy_entropy(seed)
    # CuPy seeds a new generator from the environment.
    os.environ["CUPY_SEED"] = str(seed % 2**32)
    reset_cupy_generators()
    seed_hypothesis(seed)
