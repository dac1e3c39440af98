"""Makes a witness as small and plain as it can be while it shows the same symptom."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from mutkern.corpus.problem import Problem
from mutkern.corpus.program import Program
from mutkern.corpus.recipe import Recipe, TensorFill
from mutkern.corpus.relations import legalised
from mutkern.witness.context import ProblemContext
from mutkern.workers.checkpoint import Checkpoint

# From the plainest on. Anything else is less plain than all of these.
_PLAIN = (TensorFill("least"), TensorFill("extreme"), TensorFill())


def shrink(checkpoint: Checkpoint, context: ProblemContext, program: Program, witness: Recipe) -> Recipe:
    """`witness` itself if nothing simpler will do, or if it shows nothing."""
    judge = context.judge()

    def symptom(recipe: Recipe, quick: bool) -> str | None:
        # It is loaded anew each time, since its state may cause the fault, or hide one of the first call.
        return checkpoint.get_or_run(
            (recipe, quick), lambda: judge.check(judge.runner(program), recipe, quick=quick).symptom
        )

    if (wanted := symptom(witness, quick=False)) is None:
        return witness
    # Quick judgements usually end at a true witness. If they do not, every step is judged in full.
    for quick in (True, False):
        smallest = descend(judge.problem, witness, lambda r: symptom(r, quick) == wanted)  # noqa: B023
        if symptom(smallest, quick=False) == wanted:
            break
    return smallest


def descend(
    problem: Problem, recipe: Recipe, shows: Callable[[Recipe], bool], fills: Sequence[TensorFill] = _PLAIN
) -> Recipe:
    """Simplifies an input for as long as it `shows` the fault. `fills` are the plain values, in order."""
    while simpler := next(
        (r for r in _simpler(problem, recipe, fills) if r.is_legal(problem) and shows(r)), None
    ):
        recipe = simpler
    return recipe


def _simpler(problem: Problem, recipe: Recipe, fills: Sequence[TensorFill]) -> Iterator[Recipe]:
    """Sizes come first, since they make every later trial cheaper."""
    for name, size in sorted(recipe.dims, key=lambda item: -item[1]):
        dim = problem.dims[name]
        edges = [edge + 1 for edge in (dim.tile, 2 * dim.tile)] if dim.tile else []
        steps = [size - (size >> halvings) for halvings in range(size.bit_length())]
        for smaller in sorted({dim.nearest(n) for n in (*edges, *steps, size - dim.multiple_of)}):
            if smaller < size:
                # Sizes that are related may have to shrink together.
                other = legalised(problem, recipe.with_dims({name: smaller}), name)
                if other.dims != recipe.dims and all(
                    a <= b for a, b in zip(other.dims, recipe.dims, strict=True)
                ):
                    yield other
    plainer = [replace(recipe, schedule="ordinary"), replace(recipe, poison="nan"), recipe.first_call]
    plainer.append(replace(recipe, parameters=""))
    plainer += [recipe.with_choices({name: next(iter(problem.choices[name]))}) for name, _ in recipe.choices]
    plainer += [replace(recipe, earlier_calls=calls) for calls in range(1, recipe.earlier_calls)]
    for name in problem.inputs:
        fill = recipe.fill(name)
        plainer.append(recipe.with_fills({name: replace(fill, layout="contiguous")}))
        axis = fill.axis * (fill.layout != "contiguous")
        placed = [replace(plain, layout=fill.layout, axis=axis) for plain in fills]
        simpler = placed[: placed.index(fill)] if fill in placed else placed
        plainer += [recipe.with_fills({name: other}) for other in simpler]
    yield from (other for other in plainer if other != recipe)
