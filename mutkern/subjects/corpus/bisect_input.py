"""Moves a checker's input towards a fault's witness, to find what the checker's inputs lack."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from mutkern.audit.blame import Diagnosis, blame_memory
from mutkern.corpus.program import Program
from mutkern.corpus.recipe import SCHEDULES, Recipe, TensorFill
from mutkern.corpus.values import Range
from mutkern.model import Aspect, Cause, Symptom
from mutkern.subjects.corpus.hybrid_input import HybridInput, unless_illegal
from mutkern.subjects.corpus.inputs import RecordedInput
from mutkern.subjects.corpus.special import special_values
from mutkern.subjects.corpus.value_edits import constant_axis, varied
from mutkern.witness.judge import Judge
from mutkern.words import listed
from mutkern.workers.checkpoint import Checkpoint

CHOICES = (Cause.DTYPE, Cause.ARGUMENT)
# Where several traits are needed together, the earliest of these names the cause.
_KINDS = (
    Cause.HISTORY,
    *CHOICES,
    Cause.PARAMETERS,
    Cause.LAYOUT,
    Cause.VALUES,
    Cause.SHAPE,
    Cause.SCHEDULE,
    Cause.MEMORY,
)
# The order in which it is tried whether a fault shows without a kind of trait.
_DROPPED = (
    Cause.PARAMETERS,
    Cause.VALUES,
    Cause.LAYOUT,
    Cause.HISTORY,
    Cause.SCHEDULE,
    Cause.MEMORY,
    *CHOICES,
)
_LARGEST_GROWTH = 4
_MOST_REDRAWS, _STEPS_FOR_REDRAWS = 200, 2**24
# A threshold is sought among this many halvings of the way to the legal limit, in this many steps.
_OCTAVES, _BISECTIONS = 16, 8


class Trait(NamedTuple):
    """One way in which the witness differs from the checker's input, such as the values of one tensor."""

    kind: Cause
    subject: str = ""


class Bisection(NamedTuple):
    """The cause of a miss, and the traits with which one input of the checker's shows the fault."""

    diagnosis: Diagnosis
    call: RecordedInput
    needed: list[Trait]


class InputBisector:
    """Gives a checker's input one trait of the witness after another, and sees when the fault shows."""

    def __init__(self, checkpoint: Checkpoint, judge: Judge, program: Program, witness: Recipe) -> None:
        self._checkpoint, self._judge, self._problem = checkpoint, judge, judge.problem
        self._runner, self.witness = judge.runner(program), witness

    def cause(self, calls: Sequence[RecordedInput], may_race: bool) -> Bisection:
        timing = [Trait(Cause.SCHEDULE)] * may_race
        for call in calls:
            own = HybridInput.of(self._problem, call)
            if symptom := self.symptom(replace(own, sanitize=True, poison=self.witness.poison)):
                if not self.symptom(own):
                    return Bisection(blame_memory(symptom), call, [Trait(Cause.MEMORY)])
                # It was right on this very input when the checker ran it.
                if self._runner.program.cheat:
                    return Bisection(Diagnosis(Cause.MEMORY, Aspect.LEFTOVERS), call, [])
                return Bisection(Diagnosis(Cause.CHANCE, Aspect.TIMING), call, timing)
        first = HybridInput.of(self._problem, calls[0])
        if may_race and any(self.symptom(replace(first, schedule=schedule)) for schedule in SCHEDULES[1:]):
            return Bisection(Diagnosis(Cause.SCHEDULE, Aspect.WARPS), calls[0], timing)
        nearest: tuple[RecordedInput, list[Trait]] | None = None
        # A call with the witness's choices tells best what else is lacking.
        for call in sorted(calls, key=lambda call: len({*self.witness.choices} - {*call.choices})):
            needed = self._needed(call)
            if nearest is None or len(needed) < len(nearest[1]):
                nearest = call, needed
            if len(needed) <= 1:
                break
        assert nearest is not None
        return Bisection(self._name(*nearest), *nearest)

    def symptom(self, recipe: Recipe) -> Symptom | None:
        def experiment() -> Symptom | None:
            # A variant whose witness is a sequence keeps state, which must not pass between experiments.
            runner = self._judge.runner(self._runner.program) if self.witness.history else self._runner
            return unless_illegal(lambda: self._judge.check(runner, recipe, quick=True).symptom)

        return self._checkpoint.get_or_run(recipe, experiment)

    def _differences(self, call: RecordedInput) -> list[Trait]:
        witness = self.witness
        traits = [Trait(Cause.VALUES, name) for name in self._problem.inputs]
        traits += [Trait(Cause.LAYOUT, name) for name, fill in witness.fills if fill.layout != "contiguous"]
        for name, _ in sorted({*self._problem.form(witness.choices).chosen} - {*call.choices}):
            is_dtype = all(isinstance(x, torch.dtype) for x in self._problem.choices[name].values())
            traits.append(Trait(Cause.DTYPE if is_dtype else Cause.ARGUMENT, name))
        traits += [Trait(Cause.HISTORY)] if witness.history else []
        traits += [Trait(Cause.PARAMETERS)] if witness.parameters != call.parameters else []
        traits += [Trait(Cause.SCHEDULE)] if witness.schedule != "ordinary" else []
        shape = [Trait(Cause.SHAPE, name) for name, size in witness.dims if (name, size) not in call.dims]
        return [*traits, Trait(Cause.MEMORY), *shape]

    def hybrid(self, call: RecordedInput, traits: Sequence[Trait]) -> HybridInput:
        """The checker's input, with these traits as the witness has them."""
        witness, kinds = self.witness, {trait.kind for trait in traits}
        fills = {}
        for name, fill in witness.fills:
            layout = fill.layout if Trait(Cause.LAYOUT, name) in traits else "contiguous"
            placed = TensorFill(layout=layout, axis=fill.axis * (layout != "contiguous"))
            fills[name] = replace(fill, layout=layout) if Trait(Cause.VALUES, name) in traits else placed
        dims = dict(call.dims) | {n: size for n, size in witness.dims if Trait(Cause.SHAPE, n) in traits}
        taken = {trait.subject for trait in traits if trait.kind in CHOICES}
        choices = dict(call.choices) | {
            n: x for n, x in self._problem.form(witness.choices).chosen if n in taken
        }
        return HybridInput(
            tuple(dims.items()),
            tuple(fills.items()),
            witness.seed,
            witness.schedule if Cause.SCHEDULE in kinds else "ordinary",
            *((witness.history, witness.earlier_calls) if Cause.HISTORY in kinds else ("", 0)),
            poison=witness.poison,
            choices=tuple(choices.items()),
            parameters=witness.parameters if Cause.PARAMETERS in kinds else call.parameters,
            sanitize=Cause.MEMORY in kinds,
            call=call,
            own=tuple(name for name in self._problem.inputs if Trait(Cause.VALUES, name) not in traits),
            own_seed=witness.seed,
        )

    def _needed(self, call: RecordedInput) -> list[Trait]:
        """Finds traits that show the fault together, and none of which can be left out.

        The shape goes last, since a witness is usually smaller than the checker's input, and so cheaper.
        """
        needed = self._differences(call)
        most_work = _LARGEST_GROWTH * max(Recipe(call.dims).work, self.witness.work)

        def drop(unwanted: list[Trait]) -> bool:
            rest = [trait for trait in needed if trait not in unwanted]
            hybrid = self.hybrid(call, rest)
            if hybrid.work > most_work or not self.symptom(hybrid):
                return False
            needed[:] = rest
            return True

        if not drop([trait for trait in needed if trait.kind != Cause.SHAPE]):
            for kind in _DROPPED:
                if (group := [a for a in needed if a.kind == kind]) and not drop(group):
                    for trait in group:
                        drop([trait])
        if (shape := [a for a in needed if a.kind == Cause.SHAPE]) and (shape == needed or not drop(shape)):
            for trait in sorted(shape, key=lambda a: self._problem.dims[a.subject].tile is not None):
                if needed != [trait]:  # with nothing left it is the checker's input, which showed nothing
                    drop([trait])
        return needed

    def _name(self, call: RecordedInput, needed: list[Trait]) -> Diagnosis:
        if not needed:
            return Diagnosis(Cause.CHANCE, Aspect.TIMING)
        first, *others = sorted(needed, key=lambda trait: _KINDS.index(trait.kind))
        also = tuple(" ".join(trait).strip() for trait in others)
        cause = Diagnosis(first.kind, Aspect.NONE, first.subject, also=also)
        if first.kind == Cause.HISTORY:
            return replace(cause, aspect=Aspect(self.witness.history), needs=self.witness.earlier_calls)
        if first.kind in CHOICES:
            label = dict(self._problem.form(self.witness.choices).chosen)[first.subject]
            return replace(cause, aspect=Aspect.OPTION, needs=label)
        if first.kind == Cause.PARAMETERS:
            return replace(cause, aspect=Aspect.CONSTANT, needs=self.witness.parameters)
        if first.kind == Cause.LAYOUT:
            return replace(cause, aspect=Aspect.STRIDES, needs=self.witness.fill(first.subject).layout)
        if first.kind == Cause.SHAPE:
            return replace(cause, aspect=Aspect.SIZE, needs=dict(self.witness.dims)[first.subject])
        if first.kind != Cause.VALUES:
            return replace(cause, aspect=Aspect.WARPS if first.kind is Cause.SCHEDULE else Aspect.POISON)
        if all(trait.kind == Cause.VALUES for trait in needed) and self._shows_by_luck(call):
            return Diagnosis(Cause.CHANCE, Aspect.DRAW)
        if (axis := self._constant_axis(call, first.subject, others)) is not None:
            return replace(cause, aspect=Aspect.CONSTANT, needs=axis)
        if special := self._needed_special_values(self.hybrid(call, needed), first.subject):
            rest = tuple(
                " ".join(t).strip() for t in others if t.kind != Cause.VALUES or t.subject not in special
            )
            aspect = Aspect.TOGETHER if len(special) > 1 else Aspect.SPECIAL
            values = listed(sorted(set().union(*special.values())), "or")
            return Diagnosis(Cause.VALUES, aspect, listed(list(special)), values, rest)
        aspect, needs = self._describe_values(self.hybrid(call, needed), first.subject)
        return replace(cause, aspect=aspect, needs=needs)

    def _constant_axis(self, call: RecordedInput, name: str, others: list[Trait]) -> int | None:
        """An axis along which the checker's tensor never varies, if values that do show the fault."""
        specs = self._problem.form(call.choices).inputs
        own = dict(zip(specs, call.tensors(), strict=True)).get(name)
        if (
            own is None
            or (axis := constant_axis(own)) is None
            or not (edit := varied(name, specs[name], own))
        ):
            return None
        return axis if self.symptom(replace(self.hybrid(call, others), edits=(edit,))) else None

    def _needed_special_values(self, hybrid: HybridInput, subject: str) -> dict[str, set[str]]:
        """The special values without which the fault does not show, by tensor, if `subject` has any."""
        inputs = self._problem.form(hybrid.choices).inputs
        pairs = zip(inputs.items(), self._judge.inputs.pristine(hybrid), strict=True)
        held = {name: found for (name, spec), x in pairs if (found := special_values(spec, x))}

        def is_needed(name: str) -> bool:
            return not self.symptom(replace(hybrid, ordinary=name))

        return {n: held[n] for n in filter(is_needed, held)} if subject in held and is_needed(subject) else {}

    def _shows_by_luck(self, call: RecordedInput) -> bool:
        """Tells whether other random samples from the checker's own distribution show the fault."""
        own = HybridInput.of(self._problem, call)
        case = self._checkpoint.get_or_run("cost", lambda: self._cost(own))
        draws = min(_MOST_REDRAWS, _STEPS_FOR_REDRAWS // case)
        return any(self.symptom(replace(own, seed=1 + draw)) for draw in range(max(draws, 1)))

    def _cost(self, recipe: Recipe) -> int:
        case = self._judge.case(recipe)
        if case is None:
            return _STEPS_FOR_REDRAWS
        return max(1, sum(seen.trace.cost for seen in case.originals.values()))

    def _describe_values(self, hybrid: HybridInput, name: str) -> tuple[Aspect, float | str]:
        """How far beyond the checker's range the values must go, or else what pattern they must have."""
        fill, legal = self.witness.fill(name), self._problem.inputs[name].values
        pattern = (Aspect.PATTERN, fill.pattern) if fill.scale > 0.25 else (Aspect.SMALL, fill.scale)
        if not isinstance(legal, Range):
            return pattern
        names = self._problem.form(hybrid.call.choices).inputs
        recorded = dict(zip(names, hybrid.call.tensors(), strict=True)).get(name, torch.empty(0)).double()
        if not (recorded := recorded[recorded.isfinite()]).numel():
            return pattern
        low, high = float(recorded.min()), float(recorded.max())
        if self.symptom(replace(hybrid, limits=(name, low, high))):
            return pattern

        def reaching(base: HybridInput, side: Aspect, share: float) -> HybridInput:
            down, up = (share * (side != other) for other in (Aspect.ABOVE, Aspect.BELOW))
            limits = low + down * min(legal.low - low, 0), high + up * max(legal.high - high, 0)
            return replace(base, limits=(name, *limits))

        # A constant shows most faults at a milder value than a random draw does.
        constants = {Aspect.BELOW: "negative-extreme", Aspect.ABOVE: "extreme"}
        has_room = {Aspect.BELOW: legal.low < low, Aspect.ABOVE: legal.high > high}
        sides = [side for side in has_room if has_room[side]]
        tries = [
            (hybrid.with_fills({name: replace(fill, pattern=constants[s], scale=1.0)}), s) for s in sides
        ]
        tries += [(hybrid, side) for side in (*sides, Aspect.BEYOND)]
        for base, side in tries:
            assert isinstance(base, HybridInput)
            if self.symptom(reaching(base, side, 1.0)) and not self.symptom(reaching(base, side, 0.0)):
                shows, hides = 0.0, -float(_OCTAVES)
                for _ in range(_BISECTIONS):
                    middle = (shows + hides) / 2
                    is_shown = self.symptom(reaching(base, side, 2**middle))
                    shows, hides = (middle, hides) if is_shown else (shows, middle)
                limits = reaching(base, side, 2**shows).limits
                assert limits is not None
                _, least, most = limits
                return side, {Aspect.BELOW: least, Aspect.ABOVE: most}.get(side, max(abs(least), abs(most)))
        return pattern
