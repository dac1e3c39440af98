"""Audits checkers on the solutions that passed `verify`, and runs them on those that were wrong.

    python benchmarks/solutions/audit.py FOLDER SAMPLE.csv OUT --within 300

The arguments are those of judge.py, which must have run. OUT gets audit.jsonl, with a line of names and
counts for each solution. They are taken in a seeded random order. A second run resumes the first.
"""

import argparse
import collections
import csv
import json
import os
import random
import sys
import time
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import suite_inputs
from lanes import Lane, OutOfTime, run_each

from mutkern.api.common import workers
from mutkern.api.request import Request
from mutkern.api.session import Session
from mutkern.api.verify import FILE, environment_of
from mutkern.audit.checker import Trial
from mutkern.audit.events import Outcome
from mutkern.audit.subject import Planner
from mutkern.audit.trials import Trials
from mutkern.checkers.function import FunctionChecker
from mutkern.corpus.loader import load_corpus
from mutkern.device import Target
from mutkern.errors import Halted, MutkernError
from mutkern.imported import kernelbench
from mutkern.imported.settings import Imported
from mutkern.model import CONTROLS, FAMILIES, FAULTS, Status
from mutkern.mutate.gaps import Region
from mutkern.mutate.mutants import Mutant
from mutkern.report.schema import Entry, to_json
from mutkern.selection import select
from mutkern.subjects.corpus.subject import CorpusPlanner, CorpusSubject
from mutkern.verification.screening import corpus_of, screen_each, task_for
from mutkern.witness.state import ProblemState
from mutkern.workers.pool import Failure

RESULTS = "audit.jsonl"
CHECKERS = ("kernelbench_evaluator", "kernelbench", "kernelbench_legacy", "kernelbench_verified", "strict")
Row = dict[str, Any]


class OneSolution(CorpusSubject):
    """What shows that a checker's verdicts repeat is spread over all solutions, with one run on each."""

    def planner(self, trials: Trials, likely: Sequence[Mutant]) -> Planner:
        planner = CorpusPlanner(trials, self._states, likely)
        planner.least_runs_on_originals = planner.rejections_to_repeat = 1
        return planner

    def gaps(self, programs: Iterable[Any]) -> list[Region]:
        return []

    @property
    def state(self) -> ProblemState:
        return self._states[0]


class Study:
    def __init__(self, arguments: argparse.Namespace, target: Target, deadline: float) -> None:
        self._arguments, self._target, self._deadline = arguments, target, deadline
        self._checkers = {name: FunctionChecker.read(Path(name)) for name in arguments.checker or CHECKERS}

    def work(self, row: Row, lane: Lane) -> None:
        """A solution that the run's time limit interrupts gets no line, and so is taken again by the next."""
        if (start := time.monotonic()) > self._deadline:
            return
        lane.deadline = min(self._deadline, start + self._arguments.timeout)
        try:
            (self._audit if row["verdict"] == "passed" else self._run_checkers)(row, lane)
        except OutOfTime:
            if lane.deadline < start + self._arguments.timeout:
                return
            row["unfinished"] = "time-limit"
        except Halted:
            raise
        except Exception as error:
            print(row["solution"], error if isinstance(error, MutkernError) else traceback.format_exc())
            lane.stop_workers()
            row["unfinished"] = "error"
        row["seconds"] = round(time.monotonic() - start, 1)
        with (self._arguments.out / RESULTS).open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
        print(
            row["seconds"],
            row["verdict"],
            row["solution"],
            row.get("unaudited", ""),
            row.get("unfinished", ""),
        )

    def _read(self, row: Row) -> tuple[Imported, kernelbench.Solution]:
        settings = Imported(row["problem"], solutions=[row["solution"]])
        (solution,), _ = kernelbench.read(settings)
        return settings, solution

    def _audit(self, row: Row, lane: Lane) -> None:
        settings, solution = self._read(row)
        (screened,) = screen_each([task_for(solution, settings, self._target)], lane)
        if screened.why:
            print(row["solution"], screened.reason)
            row["unaudited"] = screened.why
            return
        corpus = corpus_of(settings, [(solution, screened)], [])
        lane.map("Making mutants", suite_inputs.make_mutants, [(corpus,)])
        subject = OneSolution(corpus, ())
        # A cheat wraps any solution in the same way, and so says nothing about this one.
        row["mutants"] = sum(not (mutant.benign or mutant.cheat) for mutant in subject.mutants)
        if not row["mutants"]:
            row["unaudited"] = "no-mutants"
            return
        families = [family for family in FAMILIES if family != "cheat"]
        session = Session(self._checkers, subject, Request.of({"explain": False}))
        # With `sample`, each report would compute intervals, and all lanes would wait for that.
        sampling = (self._arguments.sample_size, self._arguments.seed)
        session.chosen = select(subject.mutants, subject.rules, families, [], *sampling)
        session.run(self._target, lane)
        row["checkers"] = {name: {"unaudited": "rejects-original"} for name in session.unusable}
        row["checkers"] |= {name: {"families": _counts(r.entries)} for name, r in session.reports.items()}
        for name, why in session.unusable.items():
            print(row["solution"], name, str(why).partition(": ")[2][:200])
        results = next(iter(session.results.values()), [])
        faults = [r.mutant for r in results if r.classified.witness and not r.mutant.benign]
        jobs = [(subject.state.context, mutant) for mutant in faults]
        rows = lane.map("Trying the suites' inputs", suite_inputs.inputs_exposing_fault, jobs)
        row["faults"] = [
            {
                "rule": mutant.rule,
                "family": mutant.family,
                "in_constructor": "__init__" in mutant.function,
                "exposed_by": None if isinstance(names, Failure) else names,
                "status": {
                    name: report.verdicts[mutant.id].status for name, report in session.reports.items()
                },
            }
            for mutant, names in zip(faults, rows, strict=True)
        ]

    def _run_checkers(self, row: Row, lane: Lane) -> None:
        settings, solution = self._read(row)
        job = (task_for(solution, settings, self._target), row.pop("sizes"))
        (found,) = lane.map("Trying the suites' inputs", suite_inputs.inputs_exposing_solution, [job])
        if found is None or isinstance(found, Failure):
            row["unaudited"] = "too-large" if found is None else "cannot-run"
            return
        screened, row["exposed_by"] = found
        row["at_witness_sizes"] = screened.fit.sizes == job[1]
        (loaded,) = load_corpus(corpus_of(settings, [(solution, screened)], []).root)
        context = ProblemState(loaded, (), self._target, lane).context
        trial, row["rejected"] = Trial(loaded.originals[0], self._target, 0, context=context), {}
        for name, checker in self._checkers.items():
            verdict = Trials(lane, checker).run("Running a checker", [trial])[0].verdict
            is_judged = verdict.is_called and verdict.outcome in (Outcome.ACCEPTED, Outcome.REJECTED)
            row["rejected"][name] = verdict.outcome is Outcome.REJECTED if is_judged else None


def _counts(entries: Sequence[Entry]) -> dict[str, dict[str, int]]:
    """For each family, how many variants have each status. Controls outside the rates are omitted."""
    counts = collections.defaultdict[str, collections.Counter[str]](collections.Counter)
    for entry in entries:
        own = counts[entry.family]
        if entry.status in FAULTS:
            own.update(faults=1, detected=entry.status is Status.DETECTED)
        elif entry.status in CONTROLS:
            own.update(controls=1, false_kills=entry.status is Status.FALSE_KILL)
        elif not entry.benign:
            own["unreached" if entry.reason_code == "unreached" else entry.status] += 1
    return {family: {key: int(n) for key, n in own.items()} for family, own in counts.items() if own}


def _rows(arguments: argparse.Namespace) -> list[Row]:
    """The solutions that are still to do."""
    results = json.loads((arguments.out / FILE).read_text("utf-8"))["results"]
    by_name = {result["candidate"]: result for result in results}
    rows: list[Row] = list(csv.DictReader(arguments.sample.read_text("utf-8").splitlines()))
    random.Random(arguments.seed).shuffle(rows)
    for row in rows:
        row["verdict"] = (result := by_name[row["solution"]])["verdict"]
        if row["verdict"] == "wrong":
            row |= {"kind": result["kind"], "sizes": result["witness"]["sizes"]}
    lines = path.read_text("utf-8").splitlines() if (path := arguments.out / RESULTS).exists() else []
    done = {json.loads(line).get("solution") for line in lines}
    verdicts = [arguments.only] if arguments.only else ["passed", "wrong"]
    return [row for row in rows if row["verdict"] in verdicts and row["solution"] not in done]


def main() -> None:
    start, parser = time.monotonic(), argparse.ArgumentParser(description=__doc__)
    for name in ("folder", "sample", "out"):
        parser.add_argument(name, type=lambda text: Path(text).absolute())
    parser.add_argument("--within", type=float, default=float("inf"), help="seconds for the whole run")
    parser.add_argument("--timeout", type=float, default=150.0, help="seconds for one solution")
    parser.add_argument("--mutants", dest="sample_size", type=int, default=6, help="of each solution")
    parser.add_argument("--checker", action="append", help=f"by default {', '.join(CHECKERS)}")
    parser.add_argument("--only", choices=("passed", "wrong"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int)
    arguments = parser.parse_args()
    rows = _rows(arguments)
    os.chdir(arguments.folder)
    sys.stdout.reconfigure(line_buffering=True)
    with workers("auto", arguments.jobs, None) as (target, pool):
        study = Study(arguments, target, start + arguments.within)
        settings = {"mutants": arguments.sample_size, "seed": arguments.seed, "timeout": arguments.timeout}
        with (arguments.out / RESULTS).open("a", encoding="utf-8") as file:
            file.write(json.dumps({"environment": to_json(environment_of(target, pool)), **settings}) + "\n")
        run_each(pool, study.work, rows)
    print(f"{len(_rows(arguments))} solutions are left")


if __name__ == "__main__":
    main()
