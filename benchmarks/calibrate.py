"""Scores timings of the simulator's ordinary schedule against a GPU's verdicts on `sync` faults.

    python benchmarks/agreement.py run cuda gpu-sync.out --sync
    python benchmarks/calibrate.py gpu-sync.out gpu.out

Faults in the second folder are left out, so that agreement.py can be scored on them.
"""

from __future__ import annotations

import collections
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
import torch
from agreement import CHECKER, ROOT, VERDICTS, read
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
    for mutant in make_mutants(loaded, rules):
        for timing in CANDIDATES if mutant.id in verdicts and not mutant.needs else ():
            Simulator.timing = timing
            run, _ = run_trial(checker, Trial(mutant.original, context.target, 0, mutant, context))
            status = "detected" if run.verdict.how else "missed"
            counts[timing, "same" if status == verdicts[mutant.id] else status] += 1
    return counts


@click.command()
@click.argument("gpu", type=click.Path(exists=True, path_type=Path))
@click.argument("held_out", type=click.Path(exists=True, path_type=Path))
def main(gpu: Path, held_out: Path) -> None:
    excluded, verdicts = read(held_out), collections.defaultdict[str, dict[str, str]](dict)
    for name, mutant in read(gpu).items():
        if mutant["status"] in VERDICTS and name not in excluded:
            verdicts[mutant["problem"]][name] = mutant["status"]
    folders = {path.parent.name: path.parent for path in (ROOT / "corpora").rglob("problem.py")}
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as workers:
        parts = workers.map(outcomes, [folders[name] for name in verdicts], verdicts.values())
        counts = sum(parts, collections.Counter[tuple[Timing, str]]())
    rows = [[*timing, *(counts[timing, outcome] for outcome in ("same", *VERDICTS))] for timing in CANDIDATES]
    headers = [*Timing._fields, "same verdict", "only the simulator detects", "only the GPU detects"]
    click.echo(tabulate(rows, headers))


if __name__ == "__main__":
    main()
