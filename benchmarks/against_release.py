"""The time of one audit at an earlier commit and now, each from an empty cache and on the same mutants.

python benchmarks/against_release.py 0a49940 examples/kda/checker.py --corpus kda
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

ROOT = Path(__file__).parents[1]
# Today's rules make more mutants, and no option selects by id.
ONLY_THESE = """
import json, sys
from mutkern import cli, selection
ids, select = set(json.loads(open(sys.argv.pop(1)).read())), selection.select
selection.select = lambda mutants, *rest: select([m for m in mutants if m.id in ids], *rest)
cli.main()
"""


def audit(code: Path, start: list[str], words: list[str], folder: Path) -> tuple[float, dict[str, str]]:
    """Returns the seconds, and the status of each variant."""
    folder.mkdir()
    places = {"PYTHONPATH": code, "MUTKERN_CACHE": folder / "cache", "CUDA_CACHE_PATH": folder / "driver"}
    command = [sys.executable, "-P", *start, "audit", *words, "--out", str(folder)]
    began, environment = time.perf_counter(), os.environ | {name: str(path) for name, path in places.items()}
    subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
    seconds, report = time.perf_counter() - began, json.loads((folder / "report.json").read_text())
    entries = (entry for key in ("mutants", "controls", "excluded_controls") for entry in report[key])
    return seconds, {entry["id"]: entry["status"] for entry in entries}


def main(commit: str, *words: str) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        (old := (folder := Path(temporary)) / "code").mkdir()
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True).stdout
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
        then, before = audit(old, ["-m", "mutkern"], list(words), folder / "then")
        (ids := folder / "ids.json").write_text(json.dumps(list(before)))
        now, after = audit(ROOT, ["-c", ONLY_THESE, str(ids)], list(words), folder / "now")
    print(tabulate([[commit, len(before), then], ["now", len(after), now]], ["code", "variants", "seconds"]))
    changed = sum(after.get(id) != status for id, status in before.items())
    print(f"Speed-up: {then / now:.2f}. Variants with another status: {changed}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
