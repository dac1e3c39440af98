"""Audits some drawn files, applies each tests.patch unedited to a copy of its library, and audits that.

python benchmarks/libraries/patches.py LIBRARIES drawn.json OUT NUMBER... [--device cuda] [--sample N]
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

FAILING = re.compile(r"^error: (\S+::.*?) (?:cannot be run here|fails on the unchanged code)", re.MULTILINE)


def run(words: list[str], root: Path, file: dict[str, list[str]], log: Path) -> tuple[int, float]:
    folders = [str(root / "src"), os.environ.get("PYTHONPATH", ""), str(Path(__file__).parent.resolve())]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(folders), "WORDS": " ".join(file["words"])}
    started = time.monotonic()
    with log.open("a") as output:
        command = [sys.executable, "-m", *words]
        ended = subprocess.run(command, cwd=root, env=environment, stdout=output, stderr=output, check=False)
    return ended.returncode, time.monotonic() - started


def selected(log: Path) -> list[str]:
    """The arguments of pytest. They leave out the tests that failed on the unchanged code."""
    failing = set(FAILING.findall(log.read_text())) if log.exists() else set()
    return ["-p", "small_cases", *(f"--deselect={test}" for test in sorted(failing))]


def summary(folder: Path) -> str:
    report = json.loads((folder / "report.json").read_text())
    statuses = [entry["status"] for entry in (*report["mutants"], *report["controls"])]
    counts = ", ".join(f"{statuses.count(s)} {s}" for s in ("detected", "missed", "undecided", "rejected"))
    return "{:.1f}% to {:.1f}% ({})".format(*report["detection_range"], counts)


@click.command(help=__doc__)
@click.argument("libraries", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.argument("drawn", type=click.Path(exists=True, path_type=Path))
@click.argument("out", type=click.Path(resolve_path=True, path_type=Path))
@click.argument("numbers", type=int, nargs=-1)
@click.option("--device", default="cpu")
@click.option("--sample", type=int)
@click.option("--jobs", default=2)
def main(
    libraries: Path,
    drawn: Path,
    out: Path,
    numbers: tuple[int, ...],
    device: str,
    sample: int | None,
    jobs: int,
) -> None:
    for number in numbers:
        file, folder = json.loads(drawn.read_text())[number], out / f"{number}-{device}"
        folder.mkdir(parents=True, exist_ok=True)
        log, root, name = folder / "log", libraries / file["library"], f"{number} {file['file']} on {device}"
        audit = ["mutkern", "audit", file["tests"], "--mutate", file["file"], "--device", device, f"-j{jobs}"]
        audit += [f"--sample={sample}"] if sample else []
        selection, tried = selected(log), None
        while selection != tried:  # again, as long as an audit names a new failing test
            code, seconds = run([*audit, f"--out={folder}", "--", *selection], root, file, log)
            click.echo(f"{name}: {summary(folder) if code == 0 else f'exit {code}'}, {seconds:.0f} s")
            selection, tried = selected(log), selection
        if not (patch := folder / "tests.patch").exists():
            continue
        with tempfile.TemporaryDirectory() as scratch:
            copy = Path(shutil.copytree(root, Path(scratch, root.name), symlinks=True))
            subprocess.run(["git", "apply", patch], cwd=copy, check=True)
            again = [
                *audit,
                "--variations=0",
                "--no-explain",
                f"--out={folder / 'patched'}",
                "--",
                *selection,
            ]
            code, _ = run(again, copy, file, log)
            click.echo(f"{name}, patched: {summary(folder / 'patched') if code == 0 else f'exit {code}'}")


if __name__ == "__main__":
    main()
