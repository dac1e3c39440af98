"""Searching a corpus for witnesses, and looking at the rules and at the machine."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from mutkern import cache, cache_size, installation
from mutkern.api.common import require_positive, workers
from mutkern.device import free_memory
from mutkern.device.gpu.driver import cuda_version
from mutkern.errors import MutkernError
from mutkern.files import Json, PathLike, as_list, require_writable
from mutkern.model import Status
from mutkern.report.schema import to_json
from mutkern.workers.capacity import default_size
from mutkern.workers.pool import Failure, Progress

if TYPE_CHECKING:
    from mutkern.selection import Corpus


def find_witnesses(
    corpus: Corpus,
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
    require_positive(budget=budget)
    with workers(device, jobs, progress) as (target, pool):
        from mutkern.report import entries
        from mutkern.selection import Catalogue
        from mutkern.verification.screening import screen
        from mutkern.witness.classify import classify
        from mutkern.witness.state import ProblemState

        catalogue = Catalogue.load(screen(corpus, target, pool), rules)
        chosen = catalogue.select(as_list(family), as_list(rule))
        classifications = []
        for loaded, mutants in catalogue.problems:
            require_writable(loaded.folder)
            state = ProblemState(loaded, mutants, target, pool)
            own = [mutant for mutant in chosen if mutant.problem == loaded.problem.name]
            classifications += classify(state, own, resume=True, budget=budget)
            state.store.save(mutants, catalogue.rules)
    return {
        "complete": all(classified.status is not Status.ERROR for classified in classifications),
        "environment": to_json(entries.environment(target)),
        "mutants": [to_json(entries.describe_classification(c, catalogue.root)) for c in classifications],
    } | ({"unaudited": [*map(to_json, rows)]} if (rows := catalogue.converted.unaudited) else {})


def list_rules(*, rules: PathLike | Iterable[PathLike] = ()) -> list[Json]:
    """The bundled rules, and those in the folders `rules`."""
    from mutkern.mutate.rule_files import load_rules

    keys = ("name", "family", "languages", "benign", "summary")
    return [{key: getattr(rule, key) for key in keys} for rule in load_rules(as_list(rules))]


def inspect_cache(*, clear: bool = False) -> Json:
    """Returns the cache's `folder`, `bytes` and `limit`. With `clear`, it is emptied first."""
    limit = cache_size.limit()
    if clear:
        cache_size.clear()
    return {"folder": str(cache.root()), "bytes": cache_size.size(), "limit": limit}


def doctor(*, device: str = "auto") -> Json:
    """Compiles and runs a kernel in each language. `checks` maps each step to None, or to what went wrong.

    `mismatches` describes each package that does not suit the others or the driver, with its cure.
    """
    installation.require_supported()
    import torch

    torch_cuda, driver = torch.version.cuda, cuda_version()
    mismatches = installation.mismatches(
        int(torch_cuda.partition(".")[0]) if torch_cuda else None, driver[0] if driver else None
    )
    try:
        return _self_test(device) | {"mismatches": mismatches}
    except MutkernError as error:
        raise type(error)("\n".join([str(error), *mismatches])) from None


def _self_test(device: str) -> Json:
    with workers(device, 1, None) as (target, pool):
        from mutkern.device import why_no_gpu
        from mutkern.device.self_test import LANGUAGES, self_test
        from mutkern.report import entries

        outcomes = pool.map("Testing", self_test, [(target, language) for language in LANGUAGES])
    return {
        "environment": to_json(entries.environment(target)),
        "no_gpu": why_no_gpu(),
        "cache": str(cache.root()),
        "workers": default_size(list(free_memory(target).values())),
        "checks": {
            name: o.reason if isinstance(o, Failure) else None
            for name, o in zip(LANGUAGES, outcomes, strict=True)
        },
    }
