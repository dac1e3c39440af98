"""Everything that the command line does, as functions that return the data it prints. See docs/report.md."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mutkern import cache
from mutkern.device import Target, any_broken, choose
from mutkern.errors import MutkernError
from mutkern.files import require_writable
from mutkern.workers.nursery import Failure
from mutkern.workers.pool import Pool, Progress, default_size

if TYPE_CHECKING:
    from mutkern.selection import PathLike

Json = dict[str, Any]

# The functions import the stages themselves, after starting the workers, so that the two
# processes load torch at the same time.


def run_audit(
    checker: PathLike,
    corpus: PathLike,
    *,
    out: PathLike | None = None,
    device: str = "auto",
    jobs: int | None = None,
    family: str | Iterable[str] = (),
    rule: str | Iterable[str] = (),
    rules: PathLike | Iterable[PathLike] = (),
    sample: int | None = None,
    seed: int = 0,
    timeout: float | None = None,
    repeats: int = 1,
    explain: bool = True,
    progress: Progress | None = None,
) -> Json:
    """Runs a checker on every fault and control. Returns the report, and writes it to `out` if given."""
    _require_positive(sample=sample, timeout=timeout, repeats=repeats)
    with cache.scratch() as recordings, _workers(device, jobs, progress) as (target, pool):
        from mutkern.audit.checker import Checker
        from mutkern.audit.run import Audit
        from mutkern.report import data
        from mutkern.selection import Catalogue, as_list
        from mutkern.witness.survey import Survey

        audit = Audit(Checker.read(Path(checker)), seed, timeout, repeats, recordings if explain else None)
        catalogue = Catalogue.load(corpus, rules)
        families, globs = as_list(family), as_list(rule)
        groups = catalogue.by_problem(catalogue.select(families, globs, sample, seed))
        if out is not None:
            require_writable(Path(out))
        work = [(Survey(loaded, mutants, target, pool), own) for loaded, mutants, own in groups]
        originals, results = audit.run(work)
    settings = {"checker": Path(checker).name, "corpus": catalogue.root.name, "seed": seed}
    settings |= {"family": families, "rule": globs, "sample": sample, "repeats": repeats, "explain": explain}
    report = data.audit_report(catalogue.root, target, settings, originals, results)
    if out is not None:
        data.write_json(report, Path(out, "report.json"))
    return report


def build_suite(
    corpus: PathLike,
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
    """Writes the smallest checker that detects the faults, and suite.json, which it also returns."""
    _require_positive(budget=budget, time_limit=time_limit, sample=sample)
    _require_one_of("minimise", minimise, ("inputs", "time"))
    _require_one_of("score", score, ("all", "lines", "none"))
    with cache.scratch() as scratch, _workers(device, jobs, progress) as (target, pool):
        from mutkern.audit.checker import Checker
        from mutkern.report import data, suite
        from mutkern.selection import Catalogue, as_list
        from mutkern.suite.build import Builder
        from mutkern.suite.fit import Goal
        from mutkern.suite.folder import Folder
        from mutkern.witness.survey import Survey

        existing = None if extend is None else Checker.read(Path(extend))
        goal = Goal(minimise == "time", budget, time_limit, may_be_empty=existing is not None)
        catalogue = Catalogue.load(corpus, rules)
        families, globs = as_list(family), as_list(rule)
        groups = catalogue.by_problem(catalogue.select(families, globs, sample, seed))
        folder = Folder(Path(out), [loaded for loaded, *_ in groups], existing)
        problems = []
        for loaded, mutants, own in groups:
            builder = Builder(Survey(loaded, mutants, target, pool), goal, seed, schedules, existing, scratch)
            scored = builder.build(
                own, score != "none", score == "all", functools.partial(folder.write, loaded)
            )
            file = folder.name(loaded) if scored.suite.text else None
            problems.append(
                suite.describe_suite(loaded.problem.name, file, scored, catalogue.root, score != "none")
            )
    settings = {"corpus": catalogue.root.name, "minimise": minimise, "budget": budget, "schedules": schedules}
    settings |= {"extend": existing.path.name if existing else None, "score": score, "seed": seed}
    report = {
        "schema": suite.SCHEMA,
        "complete": all(problem["complete"] for problem in problems),
        "environment": data.environment(target),
        "settings": settings | {"family": families, "rule": globs, "sample": sample},
        "totals": suite.totals(problems),
        "problems": problems,
    }
    data.write_json(report, Path(out, "suite.json"))
    return report


def find_witnesses(
    corpus: PathLike,
    *,
    budget: int | None = None,
    device: str = "auto",
    jobs: int | None = None,
    family: str | Iterable[str] = (),
    rule: str | Iterable[str] = (),
    rules: PathLike | Iterable[PathLike] = (),
    progress: Progress | None = None,
) -> Json:
    """Searches up to `budget` inputs for each mutant, and saves the recipes beside each problem."""
    _require_positive(budget=budget)
    with _workers(device, jobs, progress) as (target, pool):
        from mutkern.report import data
        from mutkern.selection import Catalogue, as_list
        from mutkern.witness.survey import Survey

        catalogue = Catalogue.load(corpus, rules)
        chosen = catalogue.select(as_list(family), as_list(rule))
        standings = []
        for loaded, mutants in catalogue.problems:
            require_writable(loaded.folder)
            survey = Survey(loaded, mutants, target, pool)
            survey.vouch_for_originals()
            own = [mutant for mutant in chosen if mutant.problem == loaded.problem.name]
            standings += survey.examine(own, resume=True, budget=budget)
            survey.store.save(mutants, catalogue.rules)
    return {
        "complete": all(standing.status != "error" for standing in standings),
        "environment": data.environment(target),
        "mutants": [data.describe_standing(standing, catalogue.root) for standing in standings],
    }


def replay(
    id: str,
    corpus: PathLike,
    *,
    device: str = "auto",
    rules: PathLike | Iterable[PathLike] = (),
    shrink: bool = True,
    export: PathLike | None = None,
) -> Json:
    """Runs a mutant on its witness, made small, or else on the input that came closest.

    `export` is a file for the tensors.
    """
    path = None if export is None else Path(export).absolute()
    if path is not None:
        require_writable(path.parent)
    with _workers(device, 1, None) as (target, pool):
        from mutkern.report import data
        from mutkern.selection import Catalogue
        from mutkern.witness.replay import show_wrong
        from mutkern.witness.survey import Survey

        catalogue = Catalogue.load(corpus, rules)
        loaded, mutants, mutant = catalogue.find(id)
        result = show_wrong(Survey(loaded, mutants, target, pool), mutant, shrink, path)
    entry = data.describe_mutant(mutant, catalogue.root) | {"summary": catalogue.rules[mutant.rule].summary}
    return entry | {"environment": data.environment(target)} | result


def list_mutants(
    corpus: PathLike,
    *,
    family: str | Iterable[str] = (),
    rule: str | Iterable[str] = (),
    rules: PathLike | Iterable[PathLike] = (),
) -> list[Json]:
    """Every mutant and control, without compiling any."""
    from mutkern.report import data
    from mutkern.selection import Catalogue, as_list

    catalogue = Catalogue.load(corpus, rules)
    return [data.describe_mutant(m, catalogue.root) for m in catalogue.select(as_list(family), as_list(rule))]


def show_mutant(id: str, corpus: PathLike, *, rules: PathLike | Iterable[PathLike] = ()) -> Json:
    """One mutant, with its rule's summary, its whole edited file and its stored witnesses."""
    from mutkern.report import data
    from mutkern.selection import Catalogue
    from mutkern.witness.store import Store

    catalogue = Catalogue.load(corpus, rules)
    loaded, _, mutant = catalogue.find(id)
    return data.describe_mutant(mutant, catalogue.root) | {
        "summary": catalogue.rules[mutant.rule].summary,
        "source": dict(mutant.program.sources)[mutant.file],
        "witnesses": [recipe.to_json() for recipe in Store(loaded).get(mutant).witnesses],
    }


def list_rules(*, rules: PathLike | Iterable[PathLike] = ()) -> list[Json]:
    """The bundled rules, and those in the folders `rules`."""
    from mutkern.mutate.rule_files import load_rules
    from mutkern.selection import as_list

    return [
        {
            "name": r.name,
            "family": r.family,
            "languages": r.languages,
            "benign": r.benign,
            "summary": r.summary,
        }
        for r in load_rules(as_list(rules))
    ]


def doctor(*, device: str = "auto") -> Json:
    """Compiles and runs a kernel in each language. `checks` maps each step to None, or to what went wrong."""
    with _workers(device, 1, None) as (target, pool):
        from mutkern.device import why_no_gpu
        from mutkern.device.self_test import LANGUAGES, self_test
        from mutkern.report import data

        outcomes = pool.map("Testing", self_test, [(target, language) for language in LANGUAGES])
    return {
        "environment": data.environment(target),
        "no_gpu": why_no_gpu(),
        "cache": str(cache.root()),
        "workers": default_size(),
        "checks": {
            name: o.reason if isinstance(o, Failure) else None
            for name, o in zip(LANGUAGES, outcomes, strict=True)
        },
    }


def _require_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not value > 0:
            raise MutkernError(f"{name} must be above zero, not {value}")


def _require_one_of(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise MutkernError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def _warm_up(target: Target) -> None:
    import mutkern.audit.run  # noqa: F401
    from mutkern.witness.bench import warm_up

    warm_up(target)


@contextlib.contextmanager
def _workers(device: str, jobs: int | None, progress: Progress | None) -> Iterator[tuple[Target, Pool]]:
    _require_positive(jobs=jobs)
    target = choose(device)
    require_writable(cache.root())
    pool = Pool(jobs or default_size(), functools.partial(_warm_up, target), any_broken, progress)
    with contextlib.closing(pool):
        yield target, pool
