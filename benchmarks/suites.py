"""Builds a suite for each problem of core and for kda, and sums their scores.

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


def build(name: str, out: Path, options: dict[str, object]) -> None:
    if (out / name / "suite.json").exists():
        return
    start = time.monotonic()
    try:
        mutkern.build_suite(PROBLEMS[name], out / name, **options)
    except mutkern.MutkernError as error:
        click.echo(f"{name}: {error}")
    click.echo(f"{name}: {time.monotonic() - start:.0f} s")


def summary(out: Path) -> str:
    reports = [json.loads(path.read_text()) for path in sorted(out.glob("*/suite.json"))]
    problems = [problem for report in reports for problem in report["problems"]]
    total, devices = totals(problems), collections.Counter(r["environment"]["hardware"] for r in reports)
    rows = [
        {"part": part, "rate": rate(counts["detected"], counts["faults"]), **counts}
        for part in ("fitted", "held_out", "hardest", "cheats", "left_out")
        if (counts := total[part])
    ]
    proved, mean = sum(p["optimal"] for p in problems), total["inputs"] / max(len(problems), 1)
    return (
        f"{tabulate(rows, 'keys')}\n{mean:.2f} inputs a problem, {proved} proved the best; on {dict(devices)}"
    )


@click.command()
@click.argument("out", type=click.Path(path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice(list(PROBLEMS)))
@click.option(
    "--at-once", default=1, help="Problems side by side. The fit has steps that few workers can share."
)
@click.option("-j", "--jobs", type=int)
@click.option("--seed", default=0)
@click.option("--budget", type=int)
@click.option("--score", default="lines")
def main(out: Path, names: tuple[str, ...], at_once: int, **options: object) -> None:
    with ProcessPoolExecutor(at_once) as processes:
        list(processes.map(functools.partial(build, out=out, options=options), names or PROBLEMS))
    click.echo(summary(out))


if __name__ == "__main__":
    main()
