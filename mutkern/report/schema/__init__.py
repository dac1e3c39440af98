"""The types of a report and of a comparison. JSON is only their serialisation; docs/report.md lists the keys.

A field that is `UNSET` has no key in the JSON, whereas None is written as null. Both are false in a
condition. The bounds on numbers are checked when a stored report is read, and not when a struct is built.
Sequences are lists, never tuples, so that `to_json` gives exactly what `json.load` would read back.
"""

from mutkern.report.schema.base import ALL, SCHEMA, Count, Intervals, Number, Pair, to_json
from mutkern.report.schema.comparison import CheckerScore, Comparison, SharedVariant
from mutkern.report.schema.coverage import (
    ChoiceCoverage,
    Coverage,
    DimCoverage,
    Gap,
    TensorCoverage,
    Tests,
    UnpassedArgument,
    UnreachedKernel,
)
from mutkern.report.schema.entries import Entry, Odds, Variant, Witness
from mutkern.report.schema.explanations import Explanation, FalseKillFinding, Finding, Remedy, ValueEdit
from mutkern.report.schema.report import Head, Original, Report, Shard
from mutkern.report.schema.run import Environment, LeftOut, Provenance, Run, Settings, Since, Unaudited
from mutkern.report.schema.scores import Counts, Point, Silenced, Tolerance, Window
from mutkern.report.schema.timing import Conditions, Reading, TimerFinding, Timers, Timing, WorkingSet
from mutkern.report.schema.variations import (
    Assertion,
    Patch,
    Search,
    Suspect,
    TestChange,
    TestWitness,
    Variation,
)

__all__ = [
    "ALL",
    "SCHEMA",
    "Assertion",
    "CheckerScore",
    "ChoiceCoverage",
    "Comparison",
    "Conditions",
    "Count",
    "Counts",
    "Coverage",
    "DimCoverage",
    "Entry",
    "Environment",
    "Explanation",
    "FalseKillFinding",
    "Finding",
    "Gap",
    "Head",
    "Intervals",
    "LeftOut",
    "Number",
    "Odds",
    "Original",
    "Pair",
    "Patch",
    "Point",
    "Provenance",
    "Reading",
    "Remedy",
    "Report",
    "Run",
    "Search",
    "Settings",
    "Shard",
    "SharedVariant",
    "Silenced",
    "Since",
    "Suspect",
    "TensorCoverage",
    "TestChange",
    "TestWitness",
    "Tests",
    "TimerFinding",
    "Timers",
    "Timing",
    "Tolerance",
    "Unaudited",
    "UnpassedArgument",
    "UnreachedKernel",
    "ValueEdit",
    "Variant",
    "Variation",
    "Window",
    "Witness",
    "WorkingSet",
    "to_json",
]
