"""Mutation testing for GPU kernel checkers. The names below are the whole public API."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mutkern.api import (
        build_suite,
        doctor,
        find_witnesses,
        list_mutants,
        list_rules,
        replay,
        run_audit,
        show_mutant,
    )
    from mutkern.corpus.domain import Dim, Tensor
    from mutkern.corpus.problem import Implementation, Precision, Problem
    from mutkern.corpus.values import Custom, Integers, Offsets, Range, UnitRows
    from mutkern.device.runner import launch
    from mutkern.device.schedules import with_schedule
    from mutkern.errors import BaselineError, MutkernError

__all__ = [
    "BaselineError",
    "Custom",
    "Dim",
    "Implementation",
    "Integers",
    "MutkernError",
    "Offsets",
    "Precision",
    "Problem",
    "Range",
    "Tensor",
    "UnitRows",
    "build_suite",
    "doctor",
    "find_witnesses",
    "launch",
    "list_mutants",
    "list_rules",
    "replay",
    "run_audit",
    "show_mutant",
    "with_schedule",
]
__version__ = "0.1.0"

# Names are imported on first use, because torch and Triton take seconds to load.
_HOMES = {
    **dict.fromkeys(("BaselineError", "MutkernError"), "errors"),
    **dict.fromkeys(("Dim", "Tensor"), "corpus.domain"),
    **dict.fromkeys(("Custom", "Integers", "Offsets", "Range", "UnitRows"), "corpus.values"),
    **dict.fromkeys(("Implementation", "Precision", "Problem"), "corpus.problem"),
    "launch": "device.runner",
    "with_schedule": "device.schedules",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'mutkern' has no attribute {name!r}")
    return getattr(importlib.import_module(f"mutkern.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__
