"""Counts how many faults of some solutions the witness search finds with each budget.

    python benchmarks/solutions/budget.py FOLDER SAMPLE.csv

The arguments are those of judge.py. Use an empty cache, or the searches will start where earlier ones ended.
"""

import argparse
import collections
import csv
from pathlib import Path

from mutkern.api.common import workers
from mutkern.errors import MutkernError
from mutkern.imported.settings import Imported
from mutkern.model import FAMILIES, Status
from mutkern.selection import Catalogue
from mutkern.verification.screening import screen
from mutkern.witness.classify import classify
from mutkern.witness.search import DEFAULT_BUDGET
from mutkern.witness.state import ProblemState

BUDGETS = (1, 8, 16, None, DEFAULT_BUDGET)  # None is what an audit uses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("folder", "sample"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--mutants", type=int, default=20, help="of each solution")
    parser.add_argument("--jobs", type=int)
    arguments = parser.parse_args()
    totals, families = collections.Counter[object](), [name for name in FAMILIES if name != "cheat"]
    with workers("auto", arguments.jobs, None) as (target, pool):
        for row in csv.DictReader(arguments.sample.read_text("utf-8").splitlines()):
            settings = Imported(
                arguments.folder / row["problem"], solutions=[arguments.folder / row["solution"]]
            )
            try:
                catalogue = Catalogue.load(screen(settings, target, pool), ())
            except MutkernError as error:
                print(error, flush=True)
                continue
            state, found = ProblemState(*catalogue.problems[0], target, pool), set[str]()
            chosen = [m for m in catalogue.select(families, [], arguments.mutants) if not m.benign]
            totals.update(solutions=1, mutants=len(chosen))
            for budget in BUDGETS:
                results = classify(state, [m for m in chosen if m.id not in found], True, budget)
                for result in (result for result in results if result.status is Status.FAULT):
                    found.add(result.mutant.id)
                    if budget not in BUDGETS[:2] and result.witness:
                        print(
                            " ", budget, result.tried, result.mutant.id, result.witness.to_json(), flush=True
                        )
                totals[budget or "audit"] += len(found)
            print(row["solution"], dict(totals), flush=True)


if __name__ == "__main__":
    main()
