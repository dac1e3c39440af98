"""Draws `wrong` verdicts from a run of judge.py, and runs their reproducers where mutkern cannot be imported.

    python benchmarks/solutions/reproduce.py OUT

It prints a line of CSV for each. A verdict without a reproducer is drawn like any other.
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SEED, DRAWN = 19, 40
START = (
    "import runpy, sys; sys.modules['mutkern'] = None; runpy.run_path(sys.argv.pop(), run_name='__main__')"
)


def reproduce(script: Path, timeout: float) -> str:
    with tempfile.TemporaryDirectory() as builds:  # solutions reuse the names of their extensions
        variables = os.environ | {"TORCH_EXTENSIONS_DIR": builds, "OMP_NUM_THREADS": "1"}
        try:
            words = [sys.executable, "-c", START, str(script)]
            run = subprocess.run(words, env=variables, capture_output=True, text=True, timeout=timeout)
        except subprocess.TimeoutExpired:
            return "no answer in time"
    return (
        (run.stdout if "WRONG" in run.stdout or not run.returncode else run.stderr).strip().splitlines()[-1]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--jobs", type=int, default=8)
    parser.add_argument("--timeout", type=float, default=240)
    arguments = parser.parse_args()
    results = json.loads((arguments.out / "verify.json").read_text("utf-8"))["results"]
    wrong = [result for result in results if result["verdict"] == "wrong"]
    random.Random(SEED).shuffle(wrong)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["solution", "outcome"])

    def report(result: dict[str, str]) -> None:
        script = result["reproducer"] and arguments.out / result["reproducer"]
        writer.writerow([result["candidate"], reproduce(script, arguments.timeout) if script else "none"])
        sys.stdout.flush()

    with ThreadPoolExecutor(arguments.jobs) as threads:
        # Those in CUDA go first, since nvcc takes a minute for each.
        list(
            threads.map(report, sorted(wrong[:DRAWN], key=lambda result: "/runs/" not in result["candidate"]))
        )


if __name__ == "__main__":
    main()
