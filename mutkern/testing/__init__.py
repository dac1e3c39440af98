"""Functions from which to build a strict checker (docs/oracles.md), and a timer (docs/timers.md)."""

from mutkern.testing.accuracy import assert_accurate
from mutkern.testing.forms import each_form
from mutkern.testing.guards import guarded
from mutkern.testing.inputs import hard_inputs
from mutkern.testing.parameters import other_parameters
from mutkern.testing.timing import compare_speed, time_kernel

__all__ = [
    "assert_accurate",
    "compare_speed",
    "each_form",
    "guarded",
    "hard_inputs",
    "other_parameters",
    "time_kernel",
]
