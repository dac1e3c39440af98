"""Draws a seeded sample of `undecided` mutants, and searches each much further. Nothing is stored.

python benchmarks/undecided.py SEED
"""

from __future__ import annotations

import collections
import json
import os
import tomllib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
import torch

from mutkern import cache
from mutkern.device import choose
from mutkern.mutate.rule import LARGE_OFFSETS
from mutkern.mutate.rule_files import rule_paths
from mutkern.report.diffs import one_line_diff
from mutkern.selection import Catalogue
from mutkern.witness.search import Budget, Search
from mutkern.witness.state import ProblemState

ROOT = Path(__file__).parents[1]


def undecided() -> dict[str, Path]:
    """As an audit without a GPU has them: not latent, and not skipped for want of a GPU."""
    rules = {path.stem: tomllib.loads(path.read_text()) for path in rule_paths()}
    found = {}
    for path in (ROOT / "corpora").rglob("witnesses.json"):
        for name, record in json.loads(path.read_text())["mutants"].items():
            rule, searches = rules[name.rpartition("-")[0]], record["searches"]
            skipped = rule.get("needs") == LARGE_OFFSETS and "cuda" not in searches
            latent = any(search.get("stray_access") for search in searches.values())
            if not (rule.get("benign") or record["witnesses"] or skipped or latent) and "cpu" in searches:
                found[name] = path.parent
    return found


def search_further(folder: Path, names: list[str], budget: int) -> list[str]:
    torch.set_num_threads(1)
    ((loaded, mutants),) = Catalogue.load(folder, ()).problems
    state, lines = ProblemState(loaded, mutants, choose("cpu"), pool=None), []  # type: ignore[arg-type]
    for mutant in (mutant for mutant in mutants if mutant.id in names):
        # The pool again, but with the long inputs, and then a longer climb.
        _, found, judgement = state.context.search(mutant.program, Search(), Budget(budget, budget, True))
        verdict = f"WRONG ({judgement.detail}) on {found[0].to_json()}" if found else "no witness"
        lines.append(
            f"{mutant.id} {folder.name}/{mutant.file}:{mutant.line} {one_line_diff(mutant.diff)}: {verdict}"
        )
    return lines


@click.command()
@click.argument("seed", type=int)
@click.option("--size", default=60)
@click.option("--budget", default=1000)
def main(seed: int, size: int, budget: int) -> None:
    every, sample = undecided(), collections.defaultdict(list)
    for name in sorted(every, key=lambda name: cache.digest(seed, name))[:size]:
        sample[every[name]].append(name)
    click.echo(f"{size} of {len(every)} undecided mutants")
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as workers:
        for lines in workers.map(search_further, sample, sample.values(), [budget] * len(sample)):
            click.echo("\n".join(lines))


if __name__ == "__main__":
    main()
