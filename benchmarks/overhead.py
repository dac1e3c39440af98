"""An audit's time from an empty cache, with an edited checker, and with --incremental and no change.

python benchmarks/overhead.py examples/kda/checker.py kda
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
from tabulate import tabulate

TIMER = """
import time as _time
_check = check
def check(kernel):
    started = _time.perf_counter()
    try:
        return _check(kernel)
    finally:
        with open({log!r}, "a") as log:
            print(_time.perf_counter() - started, file=log)
"""


@click.command()
@click.argument("checker", type=click.Path(exists=True, path_type=Path))
@click.argument("corpus")
@click.option("-j", "--jobs", default=len(os.sched_getaffinity(0)))
@click.option("--keep", type=click.Path(path_type=Path), help="A folder for the cache and the reports.")
def main(checker: Path, corpus: str, jobs: int, keep: Path | None) -> None:
    rows, reports = [], []
    with tempfile.TemporaryDirectory() as temporary:
        (folder := (keep or Path(temporary)).resolve()).mkdir(exist_ok=True)
        for number, name in ((0, "empty cache"), (1, "edited checker"), (1, "--incremental")):
            log, timed, out = folder / "seconds", folder / "checker.py", folder / f"out{number}"
            log.write_text("")
            timed.write_text(f"# {number}\n{checker.read_text()}{TIMER.format(log=str(log))}")
            words = [
                sys.executable,
                "-m",
                "mutkern",
                "audit",
                timed,
                "--corpus",
                corpus,
                f"-j{jobs}",
                "--out",
                out,
                *[name] * name.startswith("--"),
            ]
            caches = {"MUTKERN_CACHE": str(folder / "cache"), "CUDA_CACHE_PATH": str(folder / "driver")}
            started, environment = time.perf_counter(), os.environ | caches
            subprocess.run(list(map(str, words)), env=environment, stdout=subprocess.DEVNULL, check=True)
            wall, inside = time.perf_counter() - started, sum(map(float, log.read_text().split())) / jobs
            rows.append([name, wall, inside, wall / inside])
            reports.append(json.loads((out / "report.json").read_text()))
    click.echo(tabulate(rows, ["run", "seconds", "inside check, a worker", "ratio"], floatfmt=".2f"))
    is_same = all(report["mutants"] == reports[0]["mutants"] for report in reports)
    click.echo(f"Same verdicts, errors and causes: {is_same}")


if __name__ == "__main__":
    main()
