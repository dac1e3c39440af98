"""Stores and counts the verdicts of a run of judge.py.

python benchmarks/solutions/verdicts.py store SAMPLE.csv OUT/verify.json > verdicts.csv
python benchmarks/solutions/verdicts.py count verdicts.csv
"""

import collections
import csv
import json
import statistics
import sys
from pathlib import Path

from tabulate import tabulate

KEYS = (
    "verdict",
    "kind",
    "symptom",
    "obstacle",
    "inputs_tried",
    "stated_size",
    "uses_kernel",
    "seconds",
    "build_seconds",
)
OUTCOMES = ("passed", "own-inputs", "other-inputs", "less-precise", "unknown")


def read(path: str) -> list[dict[str, str]]:
    return list(csv.DictReader(Path(path).read_text("utf-8").splitlines()))


def store(sample: str, verified: str) -> None:
    results = {
        result["candidate"]: result for result in json.loads(Path(verified).read_text("utf-8"))["results"]
    }
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["language", "solution", *KEYS])
    for row in read(sample):
        writer.writerow([row["language"], row["solution"], *(results[row["solution"]][key] for key in KEYS)])


def count(stored: str) -> None:
    table, rows = [], read(stored)
    for name, languages in (("Triton", ["triton"]), ("CUDA", ["cuda"]), ("All", ["triton", "cuda"])):
        own = [row for row in rows if row["language"] in languages]
        outcomes = collections.Counter(row["kind"] or row["verdict"] for row in own)
        seconds = statistics.median(float(row["seconds"]) - float(row["build_seconds"]) for row in own)
        table.append([name, len(own), *(outcomes[outcome] for outcome in OUTCOMES), f"{seconds:.1f} s"])
    headers = ["Language", "Solutions", *(f"`{outcome}`" for outcome in OUTCOMES), "Median time"]
    print(tabulate(table, headers, tablefmt="github"))


if __name__ == "__main__":
    {"store": store, "count": count}[sys.argv[1]](*sys.argv[2:])
