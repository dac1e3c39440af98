"""How often the simulator and a GPU give one checker's verdict alike. docs/results.md has the method.

    python benchmarks/agreement.py GPU/report.json SIMULATOR/report.json

The reports are those of one audit, with `--device cuda` and with `--device cpu`.
"""

import collections
from pathlib import Path

import click
from tabulate import tabulate

from mutkern.model import FAULTS
from mutkern.report.reading import read_report
from mutkern.report.schema import Entry
from mutkern.words import rate

REPORT = click.Path(exists=True, dir_okay=False, path_type=Path)


def faults_of(report: Path) -> dict[str, Entry]:
    return {mutant.id: mutant for mutant in read_report(report).mutants if mutant.status in FAULTS}


@click.command(help=__doc__)
@click.argument("gpu", type=REPORT)
@click.argument("simulator", type=REPORT)
@click.option("--verbose", is_flag=True, help="List the mutants on which they differ.")
def main(gpu: Path, simulator: Path, verbose: bool) -> None:
    real, simulated = faults_of(gpu), faults_of(simulator)
    counts = collections.defaultdict[str, collections.Counter[str]](collections.Counter)
    for name, fault in sorted((simulated | real).items()):
        if name not in real or name not in simulated:
            outcome = "a fault on the GPU" if name in real else "a fault in the simulator"
        else:
            outcome = "same" if fault.status == simulated[name].status else f"{fault.status} on the GPU"
        for family in {fault.family, "sync" if fault.family == "sync" else "all but sync"}:
            counts[family][outcome] += 1
        if verbose and outcome != "same":
            click.echo(f"{fault.problem} {fault.file}:{fault.line} {name}: only {outcome}")
    others = ("detected on the GPU", "missed on the GPU", "a fault on the GPU", "a fault in the simulator")
    rows = []
    for family, count in sorted(counts.items()):
        faults = count["same"] + count[others[0]] + count[others[1]]
        rows.append([family, faults, count["same"], rate(count["same"], faults), *(count[o] for o in others)])
    headers = ["family", "faults on both", "same verdict", "share", *(f"only {other}" for other in others)]
    click.echo(tabulate(rows, headers, tablefmt="github"))


if __name__ == "__main__":
    main()
