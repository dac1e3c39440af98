"""A worker's job: the cause of one miss, found by experiment."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from mutkern import cache
from mutkern.audit.bisect_input import InputBisector
from mutkern.audit.cause import Cause
from mutkern.audit.checker import Checker
from mutkern.audit.comparison import blame_comparison
from mutkern.audit.evidence import LARGE_RECORDING, Evidence
from mutkern.corpus.recipe import Recipe
from mutkern.mutate.mutants import Mutant
from mutkern.mutate.rule import SECOND_STREAM
from mutkern.witness.context import ProblemContext
from mutkern.workers.checkpoint import Checkpoint


def explain(
    checkpoint: Checkpoint,
    context: ProblemContext,
    checker: Checker,
    seed: int,
    mutant: Mutant,
    witness: Recipe,
    evidence: Evidence,
) -> Cause | None:
    """None if the checker's calls could not be recorded."""
    judge = context.judge()
    if evidence.exposure:
        return blame_comparison(judge, checker, mutant.program, seed, evidence.exposure)
    # These two cannot be blended with other inputs: one is no property of an input, the other too large.
    if mutant.needs == SECOND_STREAM:
        return Cause("schedule", "streams")
    if witness.needs_gpu:
        return Cause("layout", "offsets")
    if not evidence.calls:
        return None
    calls, may_race = evidence.calls, mutant.family == "sync"

    def approach() -> dict[str, Any]:
        try:
            return asdict(InputBisector(checkpoint, judge, mutant.program, witness).cause(calls, may_race))
        finally:
            if any(sum(x.nbytes for x in call.tensors()) > LARGE_RECORDING for call in calls):
                judge.forget()

    case = (mutant.program.sources, witness.to_json(), [call.key for call in calls], may_race)
    key = cache.digest(context.cache_key, cache.code_version("audit"), case)
    return Cause.from_json(cache.remember("causes", key, approach))
