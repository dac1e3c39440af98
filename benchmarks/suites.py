"""Builds a suite for each problem of core and for kda, with the fewest inputs and with two.

python benchmarks/suites.py OUT

A problem whose results are in OUT already is not run again.
"""

from __future__ import annotations

import collections
import functools
import json
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
from tabulate import tabulate

import mutkern
from mutkern.report.suite import totals
from mutkern.words import rate

CORPORA = Path(__file__).parents[1] / "corpora"
PROBLEMS = {path.name: path for path in (CORPORA / "kda", *sorted((CORPORA / "core").iterdir()))}
RUNS = {"fewest": {}, "two": {"budget": 2, "score": "lines"}}


def build(name: str, out: Path, options: dict[str, object]) -> None:
    start = time.monotonic()
    for run, settings in RUNS.items():
        if not (out / run / name / "suite.json").exists():
            try:
                mutkern.build_suite(PROBLEMS[name], out / run / name, **options, **settings)
            except mutkern.MutkernError as error:
                click.echo(f"{name}: {error}")
    click.echo(f"{name}: {time.monotonic() - start:.0f} s")


def summary(out: Path) -> str:
    rows, notes = [], []
    for run in RUNS:
        reports = [json.loads(path.read_text()) for path in sorted((out / run).glob("*/suite.json"))]
        problems = [problem for report in reports for problem in report["problems"]]
        total, devices = totals(problems), collections.Counter(r["environment"]["hardware"] for r in reports)
        proved, mean = sum(p["optimal"] for p in problems), total["inputs"] / max(len(problems), 1)
        notes.append(f"{run}: {mean:.2f} inputs a problem, {proved} proved the best; on {dict(devices)}")
        for part in ("fitted", "held_out", "hardest", "cheats", "left_out"):
            if counts := total[part]:
                rows.append(
                    {"run": run, "part": part, "rate": rate(counts["detected"], counts["faults"]), **counts}
                )
    return "\n".join([tabulate(rows, "keys"), *notes])


@click.command()
@click.argument("out", type=click.Path(path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice(list(PROBLEMS)))
@click.option(
    "--at-once", default=1, help="Problems side by side. The fit has steps that few workers can share."
)
@click.option("-j", "--jobs", type=int)
@click.option("--seed", default=0)
@click.option("--summary", "only_summary", is_flag=True)
def main(out: Path, names: tuple[str, ...], at_once: int, only_summary: bool, **options: object) -> None:
    with ProcessPoolExecutor(at_once) as processes:
        list(
            processes.map(
                functools.partial(build, out=out, options=options), () if only_summary else names or PROBLEMS
            )
        )
    click.echo(summary(out))


if __name__ == "__main__":
    main()
