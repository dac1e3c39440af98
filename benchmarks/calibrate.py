"""Scores timings of the simulator's ordinary schedule against a GPU's verdicts on `sync` faults.

    mutkern audit examples/generic/checker.py --corpus corpora --family sync --device cuda --out sync
    python benchmarks/calibrate.py sync/report.json [OTHER/report.json]

Faults in the second report are left out, so that agreement.py can be scored on them.
"""

from __future__ import annotations

import collections
import itertools
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
import torch
from agreement import REPORT, faults_of
from tabulate import tabulate

from mutkern.audit.checker import Trial
from mutkern.audit.trials import run_trial
from mutkern.checkers.function import FunctionChecker
from mutkern.corpus.loader import load_problem
from mutkern.device import choose
from mutkern.device.simulator.machine import Simulator
from mutkern.device.simulator.scheduler import Timing
from mutkern.mutate.mutants import make_mutants
from mutkern.mutate.rule_files import load_rules
from mutkern.witness.context import ProblemContext

ROOT = Path(__file__).parents[1]
CHECKER = ROOT / "examples" / "generic" / "checker.py"
CANDIDATES = [
    Timing(lead, barrier_spread, load_time, load_spread)
    for lead, barrier_spread in ((1, 0), (6, 4), (16, 4), (32, 16))
    for load_time, load_spread in ((100, 10), (100, 60), (300, 30))
]


def outcomes(folder: Path, verdicts: dict[str, str]) -> collections.Counter[tuple[Timing, str]]:
    torch.set_num_threads(1)
    rules = [rule for rule in load_rules() if rule.family == "sync" or rule.name == "other-tile-size"]
    loaded, checker = load_problem(folder), FunctionChecker.read(CHECKER)
    context, counts = (
        ProblemContext(folder, loaded.digest, (), choose("cpu")),
        collections.Counter[tuple[Timing, str]](),
    )
    if context.target.lacks(loaded.problem.capability):
        return counts
    for mutant in make_mutants(loaded, rules):
        for timing in CANDIDATES if mutant.id in verdicts and not mutant.needs else ():
            Simulator.timing = timing
            run, _ = run_trial(checker, Trial(mutant.original, context.target, 0, mutant, context))
            status = "detected" if run.verdict.how else "missed"
            counts[timing, "same" if status == verdicts[mutant.id] else status] += 1
    return counts


@click.command()
@click.argument("gpu", type=REPORT)
@click.argument("held_out", type=REPORT, required=False)
def main(gpu: Path, held_out: Path | None) -> None:
    excluded = faults_of(held_out) if held_out else {}
    verdicts = {n: f.status for n, f in faults_of(gpu).items() if f.family == "sync" and n not in excluded}
    folders = [path.parent for path in (ROOT / "corpora").rglob("problem.py")]
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as workers:
        parts = workers.map(outcomes, folders, itertools.repeat(verdicts))
        counts = sum(parts, collections.Counter[tuple[Timing, str]]())
    columns = ("same", "detected", "missed")
    rows = [[*timing, *(counts[timing, outcome] for outcome in columns)] for timing in CANDIDATES]
    headers = [*Timing._fields, "same verdict", "only the simulator detects", "only the GPU detects"]
    click.echo(tabulate(rows, headers))


if __name__ == "__main__":
    main()
