"""Shows, for one mutant of a library, where its outputs differ most from the original's."""

from __future__ import annotations

from mutkern.audit.subject import Result
from mutkern.files import Json


def describe_replay(result: Result) -> Json:
    """Gives the keys of a corpus's replay, with a row for the worst call of each function's output."""
    differences = result.run.differences if result.run else ()
    worst = {(d.function, d.output): d for d in sorted(differences, key=lambda d: d.severity)}
    outputs = [
        dict(zip(("index", "expected", "actual"), d.worst or (None, None, None), strict=True))
        | {"name": f"{d.output or 'the call'} of {d.function}", "test": d.test, "symptom": d.symptom}
        | {"error": None if d.symptom else d.severity, "noise": max(d.floors, default=None)}
        for d in reversed(worst.values())
    ]
    judgement = result.classified.judgement
    return {"detail": judgement.detail if judgement else "", "inputs": [], "outputs": outputs}
