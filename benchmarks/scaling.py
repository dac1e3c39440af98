"""An audit's time and its controller's memory, for some mutants and for ten times as many.

    python benchmarks/scaling.py 100000

The corpus is copies of examples/softmax under other names. Each mutant is made, run and reported.
The copies share their compiled code, witnesses and causes, which an audit of one copy first caches.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
from tabulate import tabulate

import mutkern
from mutkern import cache

EXAMPLE = Path(__file__).parents[1] / "examples" / "softmax"
CHECKER = """
import torch

def check(kernel):
    x = torch.randn(1, 200)
    return torch.allclose(kernel(x), x.softmax(-1))
"""
# The controller's own peak: a parent would be told that of the workers too.
MEASURED = """
import atexit, re, mutkern.cli
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
mutkern.cli.main()
"""


def ids_by_edit(corpus: Path) -> dict[tuple[str, str], str]:
    return {(mutant["rule"], mutant["diff"]): mutant["id"] for mutant in mutkern.list_mutants(corpus)}


def make_copy(folder: Path, model: Path) -> None:
    shutil.copytree(model, folder)
    stored, old = json.loads((model / "witnesses.json").read_text()), ids_by_edit(model)
    records = {new: stored["mutants"].get(old.get(edit)) for edit, new in ids_by_edit(folder).items()}
    stored["mutants"] = {name: record for name, record in records.items() if record}
    (folder / "witnesses.json").write_text(json.dumps(stored))


def audit(folder: Path, corpus: Path) -> list[float]:
    words = [
        sys.executable,
        "-c",
        MEASURED,
        "audit",
        "checker.py",
        "--corpus",
        str(corpus),
        "--device",
        "cpu",
    ]
    started = time.perf_counter()
    lines = subprocess.check_output(words, cwd=folder, text=True).splitlines()
    seconds, report = (
        time.perf_counter() - started,
        json.loads((folder / "mutkern.out/report.json").read_text()),
    )
    return [len(report["mutants"]), len(report["controls"]), seconds, int(lines[-1]) / 1024]


@click.command()
@click.argument("mutants", type=click.IntRange(1))
def main(mutants: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["MUTKERN_CACHE"] = str(folder / "cache")
        (folder / "checker.py").write_text(CHECKER)
        model = Path(shutil.copytree(EXAMPLE, folder / "model" / "softmax"))
        text = (model / "problem.py").read_text().replace('"softmax"', '__file__.split("/")[-2]')
        (model / "problem.py").write_text(text)
        mutkern.find_witnesses(model, device="cpu")
        few = -(-mutants // (10 * int(audit(folder, model)[0])))
        copies = [folder / "corpus" / f"part{i // few}" / f"copy{i}" for i in range(10 * few)]
        with ProcessPoolExecutor() as workers:
            list(workers.map(make_copy, copies, [model] * len(copies)))
        rows = []
        for corpus in (copies[0].parent, folder / "corpus"):
            shutil.rmtree(cache.place("mutants"))
            rows.append(audit(folder, corpus))
    click.echo(tabulate(rows, ["mutants", "controls", "seconds", "controller, MiB"], floatfmt=".0f"))
    click.echo(f"Ten times the mutants took {rows[1][2] / rows[0][2]:.1f} times as long.")


if __name__ == "__main__":
    main()
