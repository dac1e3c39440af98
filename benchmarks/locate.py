"""Measures how well defects are located, in the simulator.

python benchmarks/locate.py originals SEED   inputs of the correct kernels, on which nothing may be found
python benchmarks/locate.py sync SEED        stored faults of a family, each on its witness
"""

import collections
import random
from pathlib import Path

import click
import torch

from mutkern.corpus.edges import ragged
from mutkern.corpus.loader import LoadedProblem
from mutkern.corpus.program import Program
from mutkern.corpus.recipe import POISONS, Recipe
from mutkern.device.base import RunOptions
from mutkern.device.locate import Defect, locate
from mutkern.device.runner import MIN_STEP_LIMIT, Runner
from mutkern.report.diffs import one_line_diff
from mutkern.selection import Catalogue
from mutkern.witness.store import Store

STORED = (Path(__file__).parents[1] / "corpora").rglob("witnesses.json")
FOLDERS = sorted(path.parent for path in STORED if path.parents[1].name != "hopper")  # it is not simulated


def run(loaded: LoadedProblem, program: Program, recipe: Recipe) -> tuple[list[Defect], str]:
    """The defects, and how the call ended."""
    ending = ["returned"]

    def call(runner: Runner) -> None:
        poison, form = POISONS[recipe.poison], loaded.problem.form(recipe.choices)
        options = RunOptions(recipe.sanitize, recipe.schedule, recipe.seed, MIN_STEP_LIMIT, poison)
        try:
            _, trace = runner(recipe.build(loaded.problem, gaps=poison), options, form)
            ending[0] = "strayed" if trace.stray_access else ending[0]
        except BaseException as error:
            ending[0] = type(error).__name__
            raise

    return locate(program, call), ending[0]


def show(defects: list[Defect]) -> None:
    for d in defects:
        print(
            f"    {d.kind} {Path(d.file).name}:{d.line} ({d.other_line}) `{d.text}`: {d.detail}", flush=True
        )


def originals(generator: random.Random, size: int) -> None:
    endings = collections.Counter[str]()
    for folder in FOLDERS:
        ((loaded, mutants),) = Catalogue.load(folder, ()).problems
        store = Store(loaded)
        stored = dict.fromkeys(r for m in mutants for r in store.get(m).witnesses if not r.needs_gpu)
        recipes = [ragged(loaded.problem), *generator.sample(list(stored), min(size - 1, len(stored)))]
        for program in loaded.originals:
            for recipe in recipes:
                defects, ending = run(loaded, program, recipe)
                endings["with a defect" if defects else ending] += 1
                if defects or ending != "returned":
                    print(folder.name, program.name, ending, recipe.to_json())
                    show(defects)
    print(dict(endings))


def faults(family: str, generator: random.Random, size: int) -> None:
    found = []
    for folder in FOLDERS:
        ((loaded, mutants),) = Catalogue.load(folder, ()).problems
        store = Store(loaded)
        for mutant in (m for m in mutants if m.family == family and not m.benign and not m.needs):
            found += [(loaded, mutant, r) for r in store.get(mutant).witnesses if not r.needs_gpu][:1]
    kinds = collections.Counter[str]()
    for loaded, mutant, recipe in generator.sample(found, size):
        defects, ending = run(loaded, mutant.program, recipe)
        kinds[defects[0].kind if defects else f"no line, {ending}"] += 1
        print(
            mutant.id, f"{loaded.folder.name}/{mutant.file}:{mutant.line}", ending, one_line_diff(mutant.diff)
        )
        show(defects)
    print(f"{size} of {len(found)}:", dict(kinds))


@click.command()
@click.argument("what")
@click.argument("seed", type=int)
@click.option("--size", type=int, help="Inputs for each original (default 4), or faults (default 60).")
def main(what: str, seed: int, size: int | None) -> None:
    torch.set_num_threads(1)
    if what == "originals":
        originals(random.Random(seed), size or 4)
    else:
        faults(what, random.Random(seed), size or 60)


if __name__ == "__main__":
    main()
