"""Tries a remedy as a checker would apply it: on the fault, which must fail, and on the correct variants."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

from msgspec import structs

from mutkern import cache
from mutkern.corpus.calling import as_tuple
from mutkern.corpus.choices import Choices
from mutkern.corpus.forms import Form
from mutkern.corpus.program import Program
from mutkern.corpus.recipe import Recipe
from mutkern.device.base import RunOptions, Trace
from mutkern.device.runner import Runner
from mutkern.errors import MachineError, MutkernError
from mutkern.model import UNBOUNDED, Symptom
from mutkern.report.schema import Remedy
from mutkern.testing.accuracy import assert_accurate
from mutkern.testing.guards import guarded
from mutkern.witness.context import ProblemContext
from mutkern.witness.judge import MARGIN
from mutkern.witness.measure import allclose_tolerance
from mutkern.witness.observe import Observation, observe
from mutkern.workers.checkpoint import Checkpoint

# A checker sees these whatever its tolerance. It does not see the other symptoms unless it looks for them.
_PLAIN_TO_SEE = (Symptom.NON_FINITE, Symptom.UNWRITTEN, Symptom.CRASH, Symptom.HANG, Symptom.EXCEPTION)


class RemedyTrial:
    """Finds the comparison with which an input exposes one fault, and passes every correct variant."""

    def __init__(self, checkpoint: Checkpoint, context: ProblemContext, program: Program) -> None:
        self._checkpoint, self._context, self._program = checkpoint, context, program
        self._judge = context.judge()

    def tried(self, remedy: Remedy, draws: Sequence[Recipe], others: Sequence[Recipe] = ()) -> Remedy | None:
        """Completes the remedy, if the fault fails on each of `draws`.

        The correct variants must pass on the first of those, and on the `others` to which it would apply.
        """
        plain = [replace(recipe.last_call, schedule="ordinary") for recipe in (draws[0], *others)]
        for is_guarded in (True,) if remedy.guarded else (False, True):
            if error := self._least("error", draws, is_guarded):
                noise = max(self._worst_of_correct("error", recipe) for recipe in plain)
                if error > MARGIN * noise:
                    return structs.replace(remedy, guarded=is_guarded, error=error, noise=noise)
            is_wrong = self._least("inaccurate", draws, is_guarded)
            if is_wrong and not any(self._worst_of_correct("inaccurate", recipe) for recipe in plain):
                return structs.replace(remedy, guarded=is_guarded)
        return None

    def _least(self, measure: str, draws: Sequence[Recipe], is_guarded: bool) -> float:
        def run(recipe: Recipe) -> float:
            return self._measure(measure, self._judge.runner(self._program), recipe, is_guarded) or 0.0

        least = UNBOUNDED
        for recipe in draws:
            key = (measure, recipe, is_guarded)
            if not (least := min(least, self._checkpoint.get_or_run(key, lambda: run(recipe)))):  # noqa: B023
                break
        return least

    def _worst_of_correct(self, measure: str, recipe: Recipe) -> float:
        def run() -> float:
            found = [self._measure(measure, runner, recipe, False) for runner in self._judge.correct_runners]
            floor = self._judge.problem.precision.epsilon if measure == "error" else 0.0
            return max(floor, *(UNBOUNDED if value is None else value for value in found))

        key = cache.digest(
            self._context.cache_key, cache.code_version("subjects/corpus", "testing"), repr(recipe)
        )
        return float(
            self._checkpoint.get_or_run(
                (measure, recipe), lambda: cache.remember("noise", measure + key, run)
            )
        )

    def _measure(self, measure: str, runner: Runner, recipe: Recipe, is_guarded: bool) -> float | None:
        """The least tolerance that passes, or whether `assert_accurate` fails. None if neither is known."""
        try:
            if (case := self._judge.case(recipe)) is None:
                return None
        except MachineError:
            raise
        except MutkernError:  # with the checker's part of it illegal, the originals may be wrong too
            return None
        form, caller = self._judge.problem.form(recipe.choices), _Caller(runner, is_guarded)
        seen = observe(cast(Runner, caller), self._judge.inputs, recipe, case.expected)
        if seen.symptom in _PLAIN_TO_SEE:
            return UNBOUNDED
        if measure == "error":
            return _tolerance(form, seen, case.expected)
        try:
            assert_accurate(form, self._judge.inputs.pristine(recipe), caller.outputs)
        except AssertionError:
            return 1.0
        except ValueError:
            return None
        return 0.0


def _tolerance(form: Form, seen: Observation, expected: list[Any]) -> float | None:
    """No tolerance serves for an output that has several right answers."""
    if seen.symptom or any(spec.compare_by for spec in form.outputs.values()):
        return None
    return max(map(allclose_tolerance, seen.outputs, expected), default=0.0)


class _Caller:
    """Stands for a runner. It calls the variant as a checker does, with no more help than `guarded` gives."""

    def __init__(self, runner: Runner, is_guarded: bool) -> None:
        self.program, self._runner, self._is_guarded = runner.program, runner, is_guarded
        self.outputs: tuple[Any, ...] = ()  # of the last call
        self._options, self._kernels = RunOptions(), dict[Choices, Callable[..., Any]]()

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        with self._runner.session():
            yield

    def __call__(self, inputs: Sequence[Any], options: RunOptions, form: Form) -> tuple[Any, Trace]:
        self._options = RunOptions(schedule=options.schedule, seed=options.seed)

        def kernel(*tensors: Any, **arguments: Any) -> Any:
            return self._runner([x for x in tensors if x is not None], self._options, form)[0]

        if self._is_guarded:
            outputs = as_tuple(self._kernels.setdefault(form.chosen, guarded(kernel, form))(*inputs))
            result = form.answer(inputs, outputs, tuple(range(len(outputs))))
        else:
            result = kernel(*inputs)
        self.outputs = form.outputs_of(inputs, result)
        return result, Trace()
