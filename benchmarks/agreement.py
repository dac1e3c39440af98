"""How often the simulator and a GPU give one checker's verdict alike. docs/results.md has the method.

python benchmarks/agreement.py run cuda gpu.out
python benchmarks/agreement.py run cpu simulator.out
python benchmarks/agreement.py compare gpu.out simulator.out
"""

from __future__ import annotations

import collections
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click
from tabulate import tabulate

from mutkern.words import rate

ROOT = Path(__file__).parents[1]
CHECKER = ROOT / "examples" / "generic" / "checker.py"
VERDICTS = ("detected", "missed")

Entries = dict[str, dict[str, Any]]


@click.group()
def main() -> None:
    pass


@main.command()
@click.argument("device", type=click.Choice(["cpu", "cuda"]))
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--share", default=0.22, help="Of each problem's mutants.")
@click.option("--sync", is_flag=True, help="Audit the whole sync family instead, to calibrate on.")
def run(device: str, out: Path, share: float, sync: bool) -> None:
    """Audits a seeded sample of every bundled problem, one problem to a core. Run it again to resume."""

    def mutants(folder: Path) -> int:
        return len(json.loads((folder / "witnesses.json").read_text())["mutants"])

    def audit(folder: Path) -> None:
        selection = ["--family", "sync"] if sync else ["--sample", str(round(share * mutants(folder)))]
        options = ["--corpus", str(folder), "--device", device, "-j", "1", "--out", str(out / folder.name)]
        if not (out / folder.name / "report.json").exists():
            command = [sys.executable, "-m", "mutkern", "audit", str(CHECKER), *options, *selection]
            result = subprocess.run(command, capture_output=True, text=True)
            click.echo(f"{folder.name}: {(result.stdout or result.stderr).splitlines()[-1]}")

    folders = [path.parent for path in (ROOT / "corpora").rglob("problem.py")]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        list(threads.map(audit, sorted(folders, key=mutants, reverse=True)))


def read(folder: Path) -> Entries:
    reports = (json.loads(path.read_text()) for path in sorted(folder.glob("*/report.json")))
    return {mutant["id"]: mutant for report in reports for mutant in report["mutants"]}


@main.command()
@click.argument("gpu", type=click.Path(exists=True, path_type=Path))
@click.argument("simulator", type=click.Path(exists=True, path_type=Path))
@click.option("--verbose", is_flag=True, help="List the mutants on which they differ.")
def compare(gpu: Path, simulator: Path, verbose: bool) -> None:
    """Counts the mutants that are faults on both devices, and apart from them those that are on one."""
    real, simulated = read(gpu), read(simulator)
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for name in sorted(real.keys() & simulated.keys()):
        a, b = real[name], simulated[name]
        on_gpu, in_simulator = a["status"] in VERDICTS, b["status"] in VERDICTS
        if on_gpu and in_simulator:
            outcome = "same" if a["status"] == b["status"] else f"{a['status']} on the GPU"
        else:
            outcome = "a fault on the GPU" if on_gpu else "a fault in the simulator" if in_simulator else ""
        for family in {a["family"], "sync" if a["family"] == "sync" else "all but sync"}:
            counts[family][outcome] += 1
        if verbose and outcome not in ("same", ""):
            click.echo(f"{a['problem']} {a['file']}:{a['line']} {name}: {a['status']}, {b['status']}")
    others = ("detected on the GPU", "missed on the GPU", "a fault on the GPU", "a fault in the simulator")
    rows = []
    for family, count in sorted(counts.items()):
        faults = count["same"] + count[others[0]] + count[others[1]]
        rows.append(
            [family, faults, count["same"], rate(count["same"], faults), *map(count.__getitem__, others)]
        )
    headers = ["family", "faults on both", "same verdict", "share", *(f"only {other}" for other in others)]
    click.echo(tabulate(rows, headers, tablefmt="github"))


if __name__ == "__main__":
    main()
