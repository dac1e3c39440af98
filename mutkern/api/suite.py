"""Building a suite."""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from mutkern import cache
from mutkern.api.common import require_one_of, require_positive, workers
from mutkern.errors import MutkernError
from mutkern.files import Json, PathLike, as_list, write_json
from mutkern.report.schema import to_json
from mutkern.workers.pool import Progress

if TYPE_CHECKING:
    from mutkern.selection import Corpus


def build_suite(
    corpus: Corpus,
    out: PathLike,
    *,
    minimise: str = "inputs",
    budget: int | None = None,
    extend: PathLike | None = None,
    schedules: bool = False,
    score: str = "all",
    time_limit: float = 60.0,
    device: str = "auto",
    jobs: int | None = None,
    family: str | Iterable[str] = (),
    rule: str | Iterable[str] = (),
    rules: PathLike | Iterable[PathLike] = (),
    sample: int | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> Json:
    """Writes a small checker that detects the faults, and suite.json, which it also returns."""
    require_positive(budget=budget, time_limit=time_limit, sample=sample)
    require_one_of("minimise", minimise, ("inputs", "time"))
    require_one_of("score", score, ("all", "lines", "none"))
    with workers(device, jobs, progress) as (target, pool), cache.scratch() as scratch:
        from mutkern.checkers.function import FunctionChecker
        from mutkern.imported.convert import as_settings, is_kernelbench
        from mutkern.report import entries, suite
        from mutkern.selection import Catalogue
        from mutkern.suite.build import Builder
        from mutkern.suite.fit import Goal
        from mutkern.suite.folder import Folder
        from mutkern.witness.state import ProblemState

        existing = None if extend is None else FunctionChecker.read(Path(extend))
        goal = Goal(minimise == "time", budget, time_limit, may_be_empty=existing is not None)
        if is_kernelbench(given := as_settings(corpus)):
            raise MutkernError(
                f"{given.path}: a suite cannot be built for KernelBench problems, since their "
                "reference is a module. Use `mutkern verify` as their checker"
            )
        catalogue = Catalogue.load(corpus, rules)
        families, globs = as_list(family), as_list(rule)
        groups = catalogue.by_problem(catalogue.select(families, globs, sample, seed))
        obstacles = {p.problem.name: why for p, *_ in groups if (why := target.lacks(p.problem.capability))}
        reasons = [f"{name} is skipped: {why}" for name, why in obstacles.items()]
        if not (groups := [group for group in groups if group[0].problem.name not in obstacles]):
            raise MutkernError("; ".join(reasons))
        for reason in reasons:
            logging.getLogger("mutkern").warning(f"WARNING: {reason}.")
        for loaded, *_ in groups:
            if not inspect.isfunction(loaded.problem.reference):
                raise MutkernError(
                    f"{loaded.problem.name}: an emitted checker holds a copy of the reference, "
                    "so the problem needs one that is a plain function in float64"
                )
        folder = Folder(Path(out), [loaded for loaded, *_ in groups], existing)
        problems = []
        for loaded, mutants, own in groups:
            state, write = (
                ProblemState(loaded, mutants, target, pool),
                functools.partial(folder.write, loaded),
            )
            builder, is_scored = Builder(state, goal, seed, schedules, existing, scratch), score != "none"
            scored = builder.build(own, is_scored, score == "all", write)
            file = folder.name(loaded) if scored.suite.text else None
            problems.append(
                suite.describe_suite(loaded.problem.name, file, scored, catalogue.root, is_scored)
            )
    settings = {"corpus": catalogue.root.name, "minimise": minimise, "budget": budget, "schedules": schedules}
    settings |= {"extend": existing.path.name if existing else None, "score": score, "seed": seed}
    report = {
        "schema": suite.SCHEMA,
        "complete": all(problem["complete"] for problem in problems),
        "environment": to_json(entries.environment(target)),
        "settings": settings | {"family": families, "rule": globs, "sample": sample},
        "totals": suite.totals(problems),
        "problems": problems,
    }
    if silenced := [mutant.benign for *_, own in groups for mutant in own if mutant.silenced]:
        report["silenced"] = {"mutants": silenced.count(False), "controls": silenced.count(True)}
    write_json(Path(out, "suite.json"), report)
    return report
