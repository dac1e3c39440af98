"""Compares the device mutants of a built project with real rebuilds. Run it in the project's root.

python benchmarks/rebuild.py cost --mutate FILE --build 'COMMAND' --kernels REGEX --object 'COMMAND'
python benchmarks/rebuild.py verdicts mutkern.out --rebuild 'COMMAND' --ptx FILE --tests 'COMMAND'
"""

from __future__ import annotations

import json
import os
import random
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click
from tabulate import tabulate

import mutkern
from mutkern.device import Target
from mutkern.device.native.pointers import demangled
from mutkern.nvcc.batch import compile_changes
from mutkern.nvcc.survey import survey
from mutkern.nvcc.unit import Ptx, units_of
from mutkern.nvcc.variants import change_of, is_swapped
from mutkern.ptx import instrument, syntax
from mutkern.subjects.library.built.setup import built
from mutkern.subjects.library.subject import LibrarySubject


def cpu_seconds(work: Callable[[], Any]) -> tuple[float, Any]:
    before = sum(os.times()[:4])
    result = work()
    return sum(os.times()[:4]) - before, result


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--mutate", required=True)
@click.option("--build", required=True)
@click.option("--kernels", required=True, help="Matches the instantiations that the tests launch.")
@click.option("--object", "objects", multiple=True, help="A command that compiles the file's object.")
@click.option("--sample", default=96, help="The mutants of one device pass.")
@click.option("--arch", default=90, help="The GPU to compile for. Nothing is run, so none is needed.")
def cost(mutate: str, build: str, kernels: str, objects: tuple[str, ...], sample: int, arch: int) -> None:
    """The CPU time of a mutant's share in a device pass, and of compiling the object."""
    subject, target = LibrarySubject([mutate], [], build=build), Target("cuda", arch, f"sm_{arch}")
    made, _ = built(subject.program, subject.mutants, build, target, ())
    found = next(own for unit in units_of(made) if (own := survey(unit, subject.program)).places)
    names = [name for name in found.unit.kernel_names if re.search(kernels, demangled(name))]
    changes = [
        c for m in subject.mutants if is_swapped(m) and (c := change_of(found, m, names)) and c.kernels
    ]
    changes = random.Random(0).sample(changes, min(sample, len(changes)))
    # A process counts among this one's children only once it has been waited for.
    running = [subprocess.Popen(command, shell=True, stdout=subprocess.DEVNULL) for command in objects]
    seconds, results = cpu_seconds(lambda: compile_changes(found, changes))
    compiled = [kernel for result in results if not isinstance(result, str) for kernel in result.values()]
    some = random.Random(0).sample(compiled, min(20, len(compiled)))
    assembling, _ = cpu_seconds(lambda: [_assemble(kernel.ptx, target.arch) for kernel in some])
    rows = [
        (
            f"A mutant's share in a pass of {len(changes)}, for {len(names)} instantiations",
            seconds / len(changes),
        )
    ]
    rows.append(("Instrumenting and assembling one kernel", assembling / len(some)))
    for number, process in enumerate(running, 1):
        seconds, code = cpu_seconds(process.wait)
        rows.append((f"Object {number}{' (failed)' * bool(code)}", seconds))
    click.echo(tabulate(rows, ("", "CPU seconds"), floatfmt=".2f"))


def _assemble(ptx: str, arch: int) -> None:
    with tempfile.NamedTemporaryFile("w", suffix=".ptx") as file:
        file.write(instrument.instrument(syntax.parse(ptx), True, True).text)
        file.flush()
        subprocess.run(["ptxas", f"-arch=sm_{arch}", file.name, "-o", os.devnull], check=True)


@main.command()
@click.argument("out", type=click.Path(exists=True, path_type=Path))
@click.option("--rebuild", required=True, help="Builds a copy of this folder, and keeps the PTX.")
@click.option("--ptx", required=True, help="The PTX that the rebuild keeps.")
@click.option(
    "--tests", required=True, help="Runs the audited tests. One that detected the mutant is appended."
)
@click.option("--sample", default=20)
def verdicts(out: Path, rebuild: str, ptx: str, tests: str, sample: int) -> None:
    """Rebuilds a random sample of an audit's device mutants, and runs the tests on each without mutkern.

    A mutant that crashed or hung is not run, since that would reach the GPU. Only its code is compared.
    """
    report = json.loads((out / "report.json").read_text())
    log = (out / "verdicts.jsonl").read_text().splitlines()
    ran = [entry for entry in report["mutants"] if entry["language"] == "cuda" and entry.get("tests_run")]

    drawn = random.Random(0).sample(ran, min(sample, len(ran)))
    sources = {e["id"]: mutkern.show_mutant(e["id"], mutate=e["file"], build="-")["source"] for e in drawn}

    def compare(entry: dict[str, Any]) -> tuple[str, ...]:
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(shutil.copytree(Path.cwd(), Path(folder, "project")))
            (copy / entry["file"]).write_text(sources[entry["id"]])
            subprocess.run(rebuild, shell=True, cwd=copy, check=True, capture_output=True)
            kernels = Ptx((copy / ptx).read_text(), ())
            line = next(line for line in log if entry["id"] in line)
            launched = set(re.findall(r'"(\w{64})"', line))
            is_same = launched <= {kernels.kernel(name).code for name in kernels.entries}
            compared = "no launch" if not launched else "same" if is_same else "differs"
            real = "not run"
            if entry["how"] not in ("crash", "hang"):
                command = f"{tests} {shlex.quote(entry['test'])}" if "::" in (entry["test"] or "") else tests
                code = subprocess.run(command, shell=True, cwd=copy, capture_output=True).returncode
                real = {0: "passed", 1: "failed"}.get(code, f"exit code {code}")
        return entry["id"], entry["status"], entry["how"] or "", compared, real

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        rows = list(pool.map(compare, drawn))
    click.echo(tabulate(rows, ("mutant", "status", "how", "code", "tests after a rebuild")))


if __name__ == "__main__":
    main()
