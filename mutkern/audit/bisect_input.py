"""Moves a checker's input towards a fault's witness, to find what the checker's inputs lack."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from mutkern.audit.cause import Cause
from mutkern.audit.hybrid_input import HybridInput
from mutkern.audit.recording import Call
from mutkern.corpus.program import Program
from mutkern.corpus.recipe import SCHEDULES, Recipe, TensorFill
from mutkern.corpus.values import Range
from mutkern.errors import MachineError, MutkernError
from mutkern.witness.judge import Judge
from mutkern.workers.checkpoint import Checkpoint

# Where several aspects are needed together, the earliest of these names the cause.
_KINDS = ("history", "layout", "values", "shape", "schedule", "memory")
_LARGEST_GROWTH = 4
_MOST_REDRAWS, _STEPS_FOR_REDRAWS = 200, 2**24
# A threshold is sought among this many halvings of the way to the legal limit, in this many steps.
_OCTAVES, _BISECTIONS = 16, 8


class Aspect(NamedTuple):
    kind: str
    subject: str = ""


class InputBisector:
    def __init__(self, checkpoint: Checkpoint, judge: Judge, program: Program, witness: Recipe) -> None:
        self._checkpoint, self._judge, self._problem = checkpoint, judge, judge.problem
        self._runner, self._witness = judge.runner(program), witness

    def cause(self, calls: Sequence[Call], may_race: bool) -> Cause:
        for call in calls:
            own = HybridInput.of(self._problem, call)
            if symptom := self._symptom(replace(own, sanitize=True, poison=self._witness.poison)):
                if not self._symptom(own):
                    return Cause("memory", "writes" if symptom == "stray-write" else "poison")
                # It was right on this very input when the checker ran it.
                return (
                    Cause("memory", "leftovers") if self._runner.program.cheat else Cause("chance", "timing")
                )
        schedules = SCHEDULES[1:] if may_race else ()
        if any(
            self._symptom(replace(HybridInput.of(self._problem, calls[0]), schedule=s)) for s in schedules
        ):
            return Cause("schedule", "warps")
        nearest: tuple[Call, list[Aspect]] | None = None
        for call in calls:
            needed = self._needed(call)
            if nearest is None or len(needed) < len(nearest[1]):
                nearest = call, needed
            if len(needed) <= 1:
                break
        assert nearest is not None
        return self._name(*nearest)

    def _symptom(self, recipe: Recipe) -> str | None:
        def experiment() -> str | None:
            try:
                return self._judge.check(self._runner, recipe, quick=True).symptom
            except MachineError:
                raise
            except MutkernError:  # with the checker's part of it illegal, the originals may be wrong too
                return None

        return self._checkpoint.get_or_run(recipe, experiment)

    def _differences(self, call: Call) -> list[Aspect]:
        witness = self._witness
        aspects = [Aspect("values", name) for name in self._problem.inputs]
        aspects += [Aspect("layout", name) for name, fill in witness.fills if fill.layout != "contiguous"]
        aspects += [Aspect("history")] if witness.history else []
        aspects += [Aspect("schedule")] if witness.schedule != "ordinary" else []
        return [
            *aspects,
            Aspect("memory"),
            *(Aspect("shape", n) for n, size in witness.dims if (n, size) not in call.dims),
        ]

    def _hybrid(self, call: Call, aspects: Sequence[Aspect]) -> HybridInput:
        """The checker's input, with these aspects as the witness has them."""
        witness, kinds = self._witness, {aspect.kind for aspect in aspects}
        fills = {}
        for name, fill in witness.fills:
            layout = fill.layout if Aspect("layout", name) in aspects else "contiguous"
            placed = TensorFill(layout=layout, axis=fill.axis * (layout != "contiguous"))
            fills[name] = replace(fill, layout=layout) if Aspect("values", name) in aspects else placed
        dims = dict(call.dims) | {n: size for n, size in witness.dims if Aspect("shape", n) in aspects}
        return HybridInput(
            tuple(dims.items()),
            tuple(fills.items()),
            witness.seed,
            witness.schedule if "schedule" in kinds else "ordinary",
            *((witness.history, witness.earlier_calls) if "history" in kinds else ("", 0)),
            poison=witness.poison,
            sanitize="memory" in kinds,
            call=call,
            own=tuple(name for name in self._problem.inputs if Aspect("values", name) not in aspects),
            own_seed=witness.seed,
        )

    def _needed(self, call: Call) -> list[Aspect]:
        """Aspects that show the fault together, and none of which can be left out.

        The shape goes last, since a witness is usually smaller than the checker's input, and so cheaper.
        """
        needed = self._differences(call)
        most_work = _LARGEST_GROWTH * max(Recipe(call.dims).work, self._witness.work)

        def drop(unwanted: list[Aspect]) -> bool:
            rest = [aspect for aspect in needed if aspect not in unwanted]
            hybrid = self._hybrid(call, rest)
            if hybrid.work > most_work or not self._symptom(hybrid):
                return False
            needed[:] = rest
            return True

        if not drop([aspect for aspect in needed if aspect.kind != "shape"]):
            for kind in ("values", "layout", "history", "schedule", "memory"):
                if (group := [a for a in needed if a.kind == kind]) and not drop(group):
                    for aspect in group:
                        drop([aspect])
        if (shape := [a for a in needed if a.kind == "shape"]) and (shape == needed or not drop(shape)):
            for aspect in sorted(shape, key=lambda a: self._problem.dims[a.subject].tile is not None):
                if needed != [aspect]:  # with nothing left it is the checker's input, which showed nothing
                    drop([aspect])
        return needed

    def _name(self, call: Call, needed: list[Aspect]) -> Cause:
        if not needed:
            return Cause("chance", "timing")
        first, *others = sorted(needed, key=lambda aspect: _KINDS.index(aspect.kind))
        cause = Cause(first.kind, subject=first.subject, also=tuple(" ".join(a).strip() for a in others))
        if first.kind == "history":
            return replace(cause, aspect=self._witness.history, needs=self._witness.earlier_calls)
        if first.kind == "layout":
            return replace(cause, aspect="strides", needs=self._witness.fill(first.subject).layout)
        if first.kind == "shape":
            return replace(cause, aspect="size", needs=dict(self._witness.dims)[first.subject])
        if first.kind != "values":
            return replace(cause, aspect="warps" if first.kind == "schedule" else "poison")
        if all(aspect.kind == "values" for aspect in needed) and self._shows_by_luck(call):
            return Cause("chance", "draw")
        aspect, needs = self._describe_values(self._hybrid(call, needed), first.subject)
        return replace(cause, aspect=aspect, needs=needs)

    def _shows_by_luck(self, call: Call) -> bool:
        """On other draws from the checker's own distribution."""
        own = HybridInput.of(self._problem, call)
        case = self._checkpoint.get_or_run("cost", lambda: self._cost(own))
        draws = min(_MOST_REDRAWS, _STEPS_FOR_REDRAWS // case)
        return any(self._symptom(replace(own, seed=1 + draw)) for draw in range(max(draws, 1)))

    def _cost(self, recipe: Recipe) -> int:
        case = self._judge.case(recipe)
        return (
            max(1, sum(seen.trace.cost for seen in case.originals.values())) if case else _STEPS_FOR_REDRAWS
        )

    def _describe_values(self, hybrid: HybridInput, name: str) -> tuple[str, float | str]:
        """How far beyond the checker's range the values must go, or else what pattern they must have."""
        fill, legal = self._witness.fill(name), self._problem.inputs[name].values
        pattern = ("pattern", fill.pattern) if fill.scale > 0.25 else ("small", fill.scale)
        if not isinstance(legal, Range):
            return pattern
        recorded = hybrid.call.tensors()[list(self._problem.inputs).index(name)].double()
        low, high = float(recorded.min()), float(recorded.max())
        if self._symptom(replace(hybrid, limits=(name, low, high))):
            return pattern

        def reaching(base: HybridInput, side: str, share: float) -> HybridInput:
            down, up = (share * (side != other) for other in ("above", "below"))
            limits = low + down * min(legal.low - low, 0), high + up * max(legal.high - high, 0)
            return replace(base, limits=(name, *limits))

        # A constant shows most faults at a milder value than a random draw does.
        constants = {"below": "negative-extreme", "above": "extreme"}
        sides = [side for side, room in (("below", legal.low < low), ("above", legal.high > high)) if room]
        tries = [
            (hybrid.with_fills({name: replace(fill, pattern=constants[s], scale=1.0)}), s) for s in sides
        ]
        tries += [(hybrid, side) for side in (*sides, "beyond")]
        for base, side in tries:
            assert isinstance(base, HybridInput)
            if self._symptom(reaching(base, side, 1.0)) and not self._symptom(reaching(base, side, 0.0)):
                shows, hides = 0.0, -float(_OCTAVES)
                for _ in range(_BISECTIONS):
                    middle = (shows + hides) / 2
                    shows, hides = (
                        (middle, hides) if self._symptom(reaching(base, side, 2**middle)) else (shows, middle)
                    )
                limits = reaching(base, side, 2**shows).limits
                assert limits is not None
                return side, {"below": limits[1], "above": limits[2]}.get(side, max(map(abs, limits[1:])))
        return pattern
