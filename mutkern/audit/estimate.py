"""Says at the start if an audit will take the simulator hours."""

from __future__ import annotations

import logging

from mutkern.words import count, duration

_LONG_SECONDS = 3600
ADVICE = "Use smaller shapes, a GPU, --sample or --shard"


def whole_audit(seconds: float, runs: int, workers: int) -> str:
    return f"about {duration(seconds / workers)} for {count(runs, 'run')} on {count(workers, 'worker')}"


def warn_if_long(seconds: float, runs: int, workers: int) -> bool:
    """`seconds` is for all runs together."""
    if is_long := seconds / workers > _LONG_SECONDS:
        estimate = whole_audit(seconds, runs, workers)
        logging.getLogger("mutkern").warning(f"WARNING: the simulator will need {estimate}. {ADVICE}.")
    return is_long
