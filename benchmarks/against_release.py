"""The time of one command at an earlier commit and now, each from an empty cache and on the same mutants.

python benchmarks/against_release.py 0a49940 --again -- audit examples/kda/checker.py --corpus kda
python benchmarks/against_release.py 0a49940 -- suite --corpus kda --score none

The commit may also be a folder that holds its files.
"""

import collections
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import click
from tabulate import tabulate

ROOT = Path(__file__).parents[1]
FAULTS = ("detected", "missed")
# Today's rules make more mutants, and no option selects by id. So the first run notes its ids for the others.
SAME_MUTANTS = """
import builtins, json, pathlib, sys
from mutkern import cli
file, usual_import = pathlib.Path(sys.argv.pop(1)), builtins.__import__
ids = set(json.loads(file.read_text())) if file.exists() else None
def select_same(mutants, *rest, **options):
    chosen = select([m for m in mutants if ids is None or m.id in ids], *rest, **options)
    if ids is None:
        file.write_text(json.dumps([m.id for m in chosen]))
    return chosen
def import_and_patch(*arguments, **options):  # importing it sooner would delay the start of the workers
    global select
    module, selection = usual_import(*arguments, **options), sys.modules.get("mutkern.selection")
    if builtins.__import__ is import_and_patch and hasattr(selection, "select"):
        select, selection.select, builtins.__import__ = selection.select, select_same, usual_import
    return module
builtins.__import__ = import_and_patch
cli.main()
"""


@dataclass
class Version:
    name: str
    code: Path
    folder: Path

    def run(self, *words: str) -> float:
        """Returns the seconds."""
        path = os.pathsep.join(filter(None, (str(self.code), os.environ.get("PYTHONPATH"))))
        caches = {name: str(self.folder / name) for name in ("MUTKERN_CACHE", "CUDA_CACHE_PATH")}
        command = [sys.executable, "-P", "-c", SAME_MUTANTS, self.folder.parent / "ids.json", *words]
        began, environment = time.perf_counter(), os.environ | caches | {"PYTHONPATH": path}
        subprocess.run(
            [*command, "--out", self.folder], env=environment, stdout=subprocess.DEVNULL, check=True
        )
        return time.perf_counter() - began

    @property
    def statuses(self) -> dict[str, str]:
        """It is empty for a suite."""
        report = json.loads(file.read_text()) if (file := self.folder / "report.json").exists() else {}
        entries = (e for key in ("mutants", "controls", "excluded_controls") for e in report.get(key, ()))
        return {entry["id"]: entry["status"] for entry in entries}


def checked_out(commit: str, folder: Path) -> Path:
    if Path(commit).is_dir():
        return Path(commit).resolve()
    folder.mkdir()
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


@click.command()
@click.argument("commit")
@click.argument("words", nargs=-1, required=True)
@click.option("--now", "new_options", default="", help="Options that only today's version gets.")
@click.option(
    "--again", is_flag=True, help="Also run both with their caches, and today's with --incremental."
)
@click.option("--keep", type=click.Path(path_type=Path), help="A new folder for the caches and the reports.")
def main(commit: str, words: tuple[str, ...], new_options: str, again: bool, keep: Path | None) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        (folder := (keep or Path(temporary)).resolve()).mkdir(exist_ok=True)
        old = Version(commit, checked_out(commit, folder / "code"), folder / "then")
        new, new_words = Version("now", ROOT, folder / "now"), (*words, *shlex.split(new_options))
        times = {"empty cache": (old.run(*words), new.run(*new_words))}
        before, after = old.statuses, new.statuses
        if again:
            times["again"] = (second := old.run(*words), new.run(*new_words))
            times["again, --incremental"] = second, new.run(*new_words, "--incremental")
    rows = [[name, then, now, then / now] for name, (then, now) in times.items()]
    click.echo(tabulate(rows, ["run", old.name, new.name, "speed-up"], floatfmt=".2f"))
    for version, statuses in ((old, before), (new, after)) if before else ():
        faults = sum(status in FAULTS for status in statuses.values())
        click.echo(f"{version.name}: {len(statuses)} variants, of which {faults} are faults")
    changes = collections.defaultdict(list)
    for name, was in before.items():
        if after.get(name) != was:
            changes[was, after.get(name, "no entry")].append(name)
    for (was, status), names in changes.items():
        click.echo(f"{len(names)} went from {was} to {status}: {' '.join(names)}")


if __name__ == "__main__":
    main()
