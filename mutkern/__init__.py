"""Mutation testing for the checkers of GPU kernels.

The public API is the names in `__all__` and the modules `mutkern.testing` and `mutkern.reward`.
All other modules are internal.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mutkern.api.audit import compare_checkers, run_audit
    from mutkern.api.corpus import doctor, find_witnesses, inspect_cache, list_rules
    from mutkern.api.library import audit_library, draft_problems
    from mutkern.api.mutants import list_mutants, replay, show_mutant
    from mutkern.api.reports import check_gate, merge_shards, write_report
    from mutkern.api.suite import build_suite
    from mutkern.api.timers import audit_timers
    from mutkern.api.verify import verify
    from mutkern.command import Command
    from mutkern.compile.tensor_map import TensorMap
    from mutkern.corpus.domain import Dim, Tensor
    from mutkern.corpus.problem import Implementation, Precision, Problem
    from mutkern.corpus.values import Custom, Integers, Offsets, Range, UnitRows
    from mutkern.device.runner import launch, with_schedule
    from mutkern.errors import BaselineError, MutkernError
    from mutkern.imported.settings import Imported

__all__ = [
    "BaselineError",
    "Command",
    "Custom",
    "Dim",
    "Implementation",
    "Imported",
    "Integers",
    "MutkernError",
    "Offsets",
    "Precision",
    "Problem",
    "Range",
    "Tensor",
    "TensorMap",
    "UnitRows",
    "audit_library",
    "audit_timers",
    "build_suite",
    "check_gate",
    "compare_checkers",
    "doctor",
    "draft_problems",
    "find_witnesses",
    "inspect_cache",
    "launch",
    "list_mutants",
    "list_rules",
    "merge_shards",
    "replay",
    "run_audit",
    "show_mutant",
    "verify",
    "with_schedule",
    "write_report",
]
__version__ = "0.1.0"

# Names are imported on first use, because torch and Triton take seconds to load.
_HOMES = {
    **dict.fromkeys(("BaselineError", "MutkernError"), "errors"),
    **dict.fromkeys(("Dim", "Tensor"), "corpus.domain"),
    **dict.fromkeys(("Custom", "Integers", "Offsets", "Range", "UnitRows"), "corpus.values"),
    **dict.fromkeys(("Implementation", "Precision", "Problem"), "corpus.problem"),
    **dict.fromkeys(("compare_checkers", "run_audit"), "api.audit"),
    **dict.fromkeys(("audit_library", "draft_problems"), "api.library"),
    **dict.fromkeys(("check_gate", "merge_shards", "write_report"), "api.reports"),
    **dict.fromkeys(("list_mutants", "replay", "show_mutant"), "api.mutants"),
    "build_suite": "api.suite",
    "audit_timers": "api.timers",
    "verify": "api.verify",
    "Command": "command",
    "TensorMap": "compile.tensor_map",
    "Imported": "imported.settings",
    **dict.fromkeys(("launch", "with_schedule"), "device.runner"),
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'mutkern' has no attribute {name!r}")
    from mutkern.installation import explaining_old_packages

    with explaining_old_packages():
        return getattr(importlib.import_module(f"mutkern.{_HOMES.get(name, 'api.corpus')}"), name)


def __dir__() -> list[str]:
    return __all__
