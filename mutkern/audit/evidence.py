"""How wrong a kernel's answers to a checker were, whatever the checker made of them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from mutkern import cache
from mutkern.audit.hybrid_input import HybridInput
from mutkern.audit.recording import Call, Exchange, Recorder
from mutkern.corpus.program import Program
from mutkern.corpus.recipe import Recipe
from mutkern.model import UNBOUNDED
from mutkern.witness.judge import MARGIN, Judge
from mutkern.witness.measure import LARGEST, MEASURES
from mutkern.witness.observe import Observation, assess
from mutkern.witness.reference import expected_outputs

_MOST_WEIGHED, _MOST_KEPT = 3, 6
LARGE_RECORDING = 2**23

# The references for the latest run in this process. The next one usually passes the same inputs.
_references: dict[tuple[str, str], list[torch.Tensor] | None] = {}


@dataclass(frozen=True)
class Exposure:
    """The kernel was wrong in this call."""

    number: int
    symptom: str
    wrong: tuple[bytes, ...] = ()  # for each output, a bit for each element; empty if any may be


@dataclass(frozen=True)
class Evidence:
    # The least t at which allclose(rtol=t, atol=t) with the reference passes on every output of every call.
    error: float | None = None
    exposure: Exposure | None = None
    calls: tuple[Call, ...] = ()  # saved: one of each kind that the checker made

    @classmethod
    def of_failure(cls, is_fault: bool) -> Evidence:
        return cls(UNBOUNDED, Exposure(0, "crash") if is_fault else None)


def weigh_answers(
    cache_key: str, judge: Judge, program: Program, recorder: Recorder, is_fault: bool, keep: bool
) -> Evidence:
    """It depends on what was passed and answered alone, so an edited checker finds it cached."""
    marks = [exchange.mark for exchange in recorder.exchanges]
    key = cache.digest(cache_key, cache.code_version("audit"), program.sources, marks, is_fault)
    error, exposed, kept = cache.remember("evidence", key, lambda: _weigh(judge, program, recorder, is_fault))
    exposure = exposed and Exposure(exposed[0], exposed[1], tuple(map(bytes.fromhex, exposed[2])))
    by_key = {exchange.call.key: exchange.call for exchange in recorder.exchanges}
    calls = tuple(by_key[name] for name in kept) if keep else ()
    for call in calls:
        call.save()
    return Evidence(error if recorder.complete else None, exposure, calls)


def _weigh(judge: Judge, program: Program, recorder: Recorder, is_fault: bool) -> list[Any]:
    wanted = {(judge.loaded.digest, exchange.call.key) for exchange in recorder.exchanges}
    for key in _references.keys() - wanted:
        del _references[key]
    assessed = [found for exchange in recorder.exchanges if (found := _assess(judge, exchange))]
    error = max((_error(seen, expected) for _, seen, expected in assessed), default=None)
    exposure = None
    if is_fault:
        worst = sorted(assessed, key=lambda found: -found[1].severity)[:_MOST_WEIGHED]
        exposure = next(filter(None, (_exposure(judge, program, *found) for found in worst)), None)
    calls = (
        _one_of_each_kind([exchange.call for exchange, *_ in assessed]) if is_fault and not exposure else []
    )
    if recorder.bytes > LARGE_RECORDING:
        judge.forget()
    exposed = exposure and [exposure.number, exposure.symptom, [mask.hex() for mask in exposure.wrong]]
    return [error, exposed, [call.key for call in calls]]


def _assess(judge: Judge, exchange: Exchange) -> tuple[Exchange, Observation, list[torch.Tensor]] | None:
    call = exchange.call
    if not all(x.numel() for x in call.tensors()):
        return None
    if (key := (judge.loaded.digest, call.key)) not in _references:
        _references[key] = expected_outputs(judge.loaded, Recipe(call.dims), call.tensors())
    if (expected := _references[key]) is None:
        return None
    return exchange, assess(judge.problem, exchange.answer, call.tensors(), expected), expected


def _error(seen: Observation, expected: list[torch.Tensor]) -> float:
    if not seen.outputs or seen.symptom == "non-finite":
        return UNBOUNDED if seen.symptom in ("non-finite", "invalid-output", "wrong-shape") else 0.0
    pairs = zip(seen.outputs, expected, strict=True)
    errors = (((y.double() - e).abs() / (1 + e.abs())).nan_to_num(UNBOUNDED).max() for y, e in pairs)
    return min(max(map(float, errors)), UNBOUNDED)


def _exposure(
    judge: Judge, program: Program, exchange: Exchange, seen: Observation, expected: list[torch.Tensor]
) -> Exposure | None:
    if seen.symptom == "non-finite":
        broken = (~output.double().isfinite() for output in exchange.answer.outputs)
        return Exposure(exchange.number, seen.symptom, tuple(map(_packed, broken)))
    if seen.symptom:
        return Exposure(exchange.number, seen.symptom)
    hybrid = HybridInput.of(judge.problem, exchange.call)
    if (case := judge.case(hybrid)) is None:
        return None
    if (symptom := judge.check_observation(program, hybrid, seen, quick=True).symptom) is None:
        return None
    masks = []
    for i, (actual, wanted) in enumerate(zip(seen.outputs, expected, strict=True)):
        place = MEASURES * i + LARGEST
        noise = max(original.errors[place] for original in case.originals.values())
        distance = (actual.double() - wanted).abs()
        wrong = (distance >= distance.max() / MARGIN) & (distance > 0)
        masks.append(wrong & (seen.errors[place] > MARGIN * noise))
    # A bias can be wrong while no single element is.
    return Exposure(
        exchange.number, symptom, tuple(map(_packed, masks)) if any(m.any() for m in masks) else ()
    )


def _packed(mask: torch.Tensor) -> bytes:
    return np.packbits(mask.flatten().numpy()).tobytes()


def _one_of_each_kind(calls: list[Call]) -> list[Call]:
    """Calls are of one kind if they differ only by the draw. The largest come first."""
    kinds: dict[object, Call] = {}
    for call in calls:
        sizes = [
            x.double().abs().mean().clamp(min=2.0**-64).log2() / 3 for x in call.tensors() if x.numel() > 64
        ]
        kinds.setdefault((call.dims, *(x.stride() for x in call.tensors()), *(int(s) for s in sizes)), call)
    ordered = sorted(kinds.values(), key=lambda call: -Recipe(call.dims).work)
    return ordered if len(ordered) <= _MOST_KEPT else ordered[:: -(-len(ordered) // _MOST_KEPT)]
