"""Holds a report to thresholds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mutkern.report import text
from mutkern.words import rate


def gate_failures(
    report: Mapping[str, Any], min_detection: float | None, max_false_kills: float | None
) -> list[str]:
    """A library's undecided survivors count against it. A simulated `sync` rate is an estimate, and does not count."""
    is_simulated = report["environment"]["simulated"] and "sync" not in report["settings"]["family"]
    counted = {name: c for name, c in report["families"].items() if not (is_simulated and name == "sync")}
    total, failures = text.total({"families": counted}), []
    detected, faults = total["detected"], total["faults"] + total["undecided"]
    aside = ", without the simulated sync family" * (len(counted) < len(report["families"]))
    if min_detection is not None and not faults:
        failures.append("there are no faults to measure detection on")
    elif min_detection is not None and 100 * detected < min_detection * faults:
        failures.append(
            f"detection is {rate(detected, faults)} ({detected} of {faults}{aside}), below {min_detection:g}%"
        )
    kills, controls = (text.total(report)[key] for key in ("false_kills", "controls"))
    if max_false_kills is not None and not controls:
        failures.append("there are no controls to measure false kills on")
    elif max_false_kills is not None and 100 * kills > max_false_kills * controls:
        failures.append(
            f"false kills are {rate(kills, controls)} ({kills} of {controls}), above {max_false_kills:g}%"
        )
    return failures
