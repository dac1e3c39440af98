"""Tries a remedy as a checker would apply it: on the fault, which must fail, and on the correct variants."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

from msgspec import structs

from mutkern import cache
from mutkern.corpus import parameters
from mutkern.corpus.calling import as_tuple
from mutkern.corpus.choices import Choices
from mutkern.corpus.forms import Form
from mutkern.corpus.program import Program
from mutkern.corpus.recipe import Recipe
from mutkern.device.base import RunOptions, Trace
from mutkern.device.runner import Runner
from mutkern.model import UNBOUNDED, Symptom
from mutkern.report.schema import Remedy
from mutkern.subjects.corpus.hybrid_input import unless_illegal
from mutkern.testing.accuracy import assert_accurate
from mutkern.testing.guards import guarded
from mutkern.witness.context import ProblemContext
from mutkern.witness.judge import MARGIN
from mutkern.witness.measure import allclose_tolerance
from mutkern.witness.observe import Observation, observe
from mutkern.workers.checkpoint import Checkpoint

# A checker sees these whatever its tolerance. It does not see the other symptoms unless it looks for them.
_PLAIN_TO_SEE = (Symptom.NON_FINITE, Symptom.UNWRITTEN, Symptom.CRASH, Symptom.HANG, Symptom.EXCEPTION)


class _Caller:
    """Stands for a runner. It calls the variant as a checker does, with no more help than `guarded` gives."""

    def __init__(self, runner: Runner, is_guarded: bool, is_correct: bool = False) -> None:
        self.program, self._runner = runner.program, runner
        self._is_guarded, self._is_correct = is_guarded, is_correct
        self.outputs: tuple[Any, ...] = ()  # of the last call
        self._options, self._kernels = RunOptions(), dict[Choices, Callable[..., Any]]()

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        with self._runner.session():
            yield

    def __call__(self, inputs: Sequence[Any], options: RunOptions, form: Form) -> tuple[Any, Trace]:
        any_order = self._is_correct and options.schedule == "ordinary"
        self._options = RunOptions(schedule=options.schedule, seed=options.seed, any_order=any_order)
        if self._is_guarded:
            if form.chosen not in self._kernels:  # one for all calls, since it keeps the inputs' addresses
                self._kernels[form.chosen] = guarded(functools.partial(self._call, form), form)
            outputs = as_tuple(self._kernels[form.chosen](*inputs))
            result = form.answer(inputs, outputs, tuple(range(len(outputs))))
        else:
            result = self._call(form, *inputs)
        self.outputs = form.outputs_of(inputs, result)
        return result, Trace()

    def _call(self, form: Form, /, *tensors: Any, **arguments: Any) -> Any:
        return self._runner([x for x in tensors if x is not None], self._options, form)[0]


_Measure = Callable[[_Caller, Recipe], float | None]


class RemedyTrial:
    """Finds the comparison with which an input exposes one fault, and passes every correct variant."""

    def __init__(self, checkpoint: Checkpoint, context: ProblemContext, program: Program) -> None:
        self._checkpoint, self._context, self._program = checkpoint, context, program
        self._judge = context.judge()

    def tried(self, remedy: Remedy, draws: Sequence[Recipe], others: Sequence[Recipe] = ()) -> Remedy | None:
        """Completes the remedy, if the fault fails on each of `draws`.

        The correct variants must pass on the first of those, and on the `others` to which it would apply.
        They are called just as the fault is: with the same guard bands, schedule and earlier calls.
        """
        epsilon = self._judge.problem.precision.epsilon
        for is_guarded in (True,) if remedy.guarded else (False, True):
            if error := self._least(self._error, draws, is_guarded):
                worst = (self._worst_of_correct(self._error, r, is_guarded) for r in (draws[0], *others))
                if error > MARGIN * (noise := max(epsilon, *worst)):
                    return structs.replace(remedy, guarded=is_guarded, error=error, noise=noise)
            if self._least(self._inaccuracy, draws, is_guarded):
                worst = (self._worst_of_correct(self._inaccuracy, r, is_guarded) for r in (draws[0], *others))
                if not any(worst):
                    return structs.replace(remedy, guarded=is_guarded)
        return None

    def _least(self, measure: _Measure, draws: Sequence[Recipe], is_guarded: bool) -> float:
        def run(recipe: Recipe) -> float:
            return measure(_Caller(self._judge.runner(self._program), is_guarded), recipe) or 0.0

        least = UNBOUNDED
        for recipe in draws:
            key = (measure.__name__, recipe, is_guarded)
            if not (least := min(least, self._checkpoint.get_or_run(key, functools.partial(run, recipe)))):
                break
        return least

    def _worst_of_correct(self, measure: _Measure, recipe: Recipe, is_guarded: bool) -> float:
        def run() -> float:
            callers = (_Caller(runner, is_guarded, is_correct=True) for runner in self._judge.correct_runners)
            found = [measure(caller, recipe) for caller in callers]
            return max(UNBOUNDED if value is None else value for value in found)

        version = cache.code_version("subjects/corpus", "testing")
        key = cache.digest(self._context.cache_key, version, measure.__name__, repr(recipe), is_guarded)
        return float(self._checkpoint.get_or_run(key, lambda: cache.remember("noise", key, run)))

    def _error(self, caller: _Caller, recipe: Recipe) -> float | None:
        """The least tolerance that passes, or None if that is not known."""
        if (case := unless_illegal(lambda: self._judge.case(recipe))) is None:
            return None
        seen = observe(cast(Runner, caller), self._judge.inputs, recipe, case.expected)
        if seen.symptom in _PLAIN_TO_SEE:
            return UNBOUNDED
        return _tolerance(self._judge.problem.form(recipe.choices), seen, case.expected)

    def _inaccuracy(self, caller: _Caller, recipe: Recipe) -> float | None:
        """1 if `assert_accurate` fails and 0 if it passes, or None if that is not known."""
        if (case := unless_illegal(lambda: self._judge.case(recipe))) is None:
            return None
        if observe(cast(Runner, caller), self._judge.inputs, recipe, case.expected).symptom in _PLAIN_TO_SEE:
            return 1.0
        form = self._judge.problem.form(recipe.choices)
        try:
            with parameters.using(recipe.parameters):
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
