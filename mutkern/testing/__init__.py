"""Functions from which to build a strict checker for any problem. See docs/oracles.md."""

from mutkern.testing.accuracy import assert_accurate
from mutkern.testing.forms import each_form
from mutkern.testing.guards import guarded
from mutkern.testing.inputs import hard_inputs
from mutkern.testing.parameters import other_parameters

__all__ = ["assert_accurate", "each_form", "guarded", "hard_inputs", "other_parameters"]
