"""Finds a simple change to a checker that exposes one fault.

The changes come from short lists that do not depend on the witness, so that many faults share one remedy.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from msgspec import structs

from mutkern.corpus.layouts import LAYOUTS
from mutkern.corpus.problem import Problem
from mutkern.corpus.recipe import SCHEDULES, Recipe
from mutkern.model import Cause
from mutkern.report.schema import Remedy
from mutkern.subjects.corpus.bisect_input import CHOICES, InputBisector, Trait
from mutkern.subjects.corpus.coverage import coverage_of
from mutkern.subjects.corpus.hybrid_input import HybridInput
from mutkern.subjects.corpus.inputs import RecordedInput
from mutkern.subjects.corpus.remedy_trial import RemedyTrial
from mutkern.subjects.corpus.value_edits import edits_of

_SEARCHED = (Cause.SHAPE, Cause.LAYOUT, Cause.VALUES, Cause.SCHEDULE)  # in this order
_LARGEST_GROWTH = 4


class RemedySearch:
    """Replaces each trait that a fault needs from its witness with a change that can be put in words."""

    def __init__(
        self, problem: Problem, bisector: InputBisector, trial: RemedyTrial, calls: Sequence[RecordedInput]
    ) -> None:
        self._problem, self._bisector, self._trial, self._calls = problem, bisector, trial, calls
        self._witness = bisector.witness

    def remedy(self, call: RecordedInput, needed: Sequence[Trait]) -> Remedy | None:
        """`needed` are the witness's traits with which this input of the checker's shows the fault."""
        witness, kinds = self._witness, {trait.kind for trait in needed}
        chosen = dict(self._problem.form(witness.choices).chosen)
        start = Remedy(
            choices={trait.subject: chosen[trait.subject] for trait in needed if trait.kind in CHOICES},
            history=witness.history * (Cause.HISTORY in kinds),
            earlier_calls=witness.earlier_calls * (Cause.HISTORY in kinds),
            guarded=Cause.MEMORY in kinds,
            parameters=witness.parameters * (Cause.PARAMETERS in kinds),
        )
        pending = [trait for kind in _SEARCHED for trait in needed if trait.kind is kind]
        if found := self._completed(call, start, pending):
            return found
        whole = Remedy(
            is_witness=True,
            schedule="" if witness.schedule == "ordinary" else witness.schedule,
            history=witness.history,
            earlier_calls=witness.earlier_calls,
            parameters=witness.parameters,
        )
        return self._trial.tried(whole, [replace(witness, sanitize=False)])

    def _completed(self, call: RecordedInput, remedy: Remedy, pending: list[Trait]) -> Remedy | None:
        if not pending:
            return self._tried(call, remedy)
        for changed, rest in self._steps(call, remedy, pending):
            recipe = self._recipe(call, changed, rest)
            if not (self._is_legal(call, recipe, changed) and self._bisector.symptom(recipe)):
                continue
            # Only the last step goes on to its next choice, which keeps the number of runs small.
            if (found := self._completed(call, changed, rest)) or rest:
                return found
        return None

    def _tried(self, call: RecordedInput, remedy: Remedy) -> Remedy | None:
        def applied(call: RecordedInput) -> Recipe:
            return replace(self._recipe(call, remedy, []), sanitize=False)

        recipe = applied(call)
        if not (remedy.dims or remedy.values or remedy.layouts or remedy.choices):
            others = [applied(other) for other in self._calls if other != call]
            return self._trial.tried(remedy, [recipe], others)
        # The user will draw other random numbers, so one lucky draw is not enough.
        return self._trial.tried(
            structs.replace(remedy, input=call.number), [recipe, replace(recipe, seed=1)]
        )

    def _steps(
        self, call: RecordedInput, remedy: Remedy, pending: list[Trait]
    ) -> Iterator[tuple[Remedy, list[Trait]]]:
        """Yields the remedy with each change that may stand for the first trait, and the traits then left."""
        (kind, name), *rest = pending
        if kind is Cause.SHAPE:
            for size in self._sizes(name, dict(call.dims)[name]):
                yield structs.replace(remedy, dims=remedy.dims | {name: size}), rest
        elif kind is Cause.LAYOUT:
            for layout in LAYOUTS[1:]:
                yield structs.replace(remedy, layouts=remedy.layouts | {name: layout}), rest
        elif kind is Cause.SCHEDULE:
            yield from ((structs.replace(remedy, schedule=schedule), rest) for schedule in SCHEDULES[1:])
        else:
            own = dict(zip(self._problem.form(call.choices).inputs, call.tensors(), strict=True))
            recipe = self._recipe(call, remedy, [])
            specs, names = self._problem.form(recipe.choices).inputs, [n for k, n in pending if k is kind]
            menus = [
                list(edits_of(n, specs[n], own.get(n, torch.empty(0)), dict(recipe.dims)))
                if n in specs
                else []
                for n in names
            ]
            # Several tensors may need the same value at the same places.
            for edit in menus[0] if len(names) > 1 else ():
                edits = [structs.replace(edit, tensor=other) for other in names]
                if all(same in menu for same, menu in zip(edits, menus, strict=True)):
                    yield structs.replace(remedy, values=[*remedy.values, *edits]), rest[len(names) - 1 :]
            yield from ((structs.replace(remedy, values=[*remedy.values, edit]), rest) for edit in menus[0])

    def _sizes(self, name: str, own: int) -> list[int]:
        dim = self._problem.dims[name]
        step, tile, shown = dim.multiple_of, dim.tile or own, dict(self._witness.dims)[name]
        wanted = (own + step, own - step, tile // 2 + step, 2 * max(own, tile) + step, 1, dim.low, shown)
        return [size for size in dict.fromkeys(map(dim.nearest, wanted)) if size != own]

    def _recipe(self, call: RecordedInput, remedy: Remedy, pending: Sequence[Trait]) -> HybridInput:
        """The checker's input with the remedy's changes, and with the `pending` traits of the witness."""
        base = self._bisector.hybrid(call, pending) if pending else HybridInput.of(self._problem, call)
        layouts = {
            name: replace(base.fill(name), layout=layout, axis=0) for name, layout in remedy.layouts.items()
        }
        changed = base.with_dims(remedy.dims).with_choices(remedy.choices).with_fills(layouts)
        assert isinstance(changed, HybridInput)
        return replace(
            changed,
            edits=tuple(remedy.values),
            schedule=remedy.schedule or base.schedule,
            history=remedy.history,
            earlier_calls=remedy.earlier_calls,
            parameters=remedy.parameters or base.parameters,
            sanitize=remedy.guarded,
        )

    def _is_legal(self, call: RecordedInput, recipe: HybridInput, remedy: Remedy) -> bool:
        most_work = _LARGEST_GROWTH * max(Recipe(call.dims).work, self._witness.work)
        if recipe.work > most_work or not recipe.is_legal(self._problem):
            return False
        if not remedy.values:
            return True
        reached = coverage_of(self._problem.form(recipe.choices), recipe.build(self._problem)).tensors
        return not any(reached[edit.tensor].outside for edit in remedy.values)
