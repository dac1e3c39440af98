"""Measures `mutkern verify --corpus` on kernels that are known to be right or wrong.

    python benchmarks/verify_corpora.py --out DIR [--faults 300] [--seconds 500]

Each kernel is written out as a candidate's files. The stored witnesses are among the search's inputs, and
were found for these very faults. So wrong kernels are also judged on a copy of the corpus without them.
Results are added to DIR/results.jsonl as they come, and the same command goes on where it stopped.
"""

import collections
import contextlib
import json
import random
import re
import runpy
import shutil
import signal
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click

from mutkern.api.common import workers
from mutkern.api.verify import environment_of
from mutkern.corpus.loader import LoadedProblem, load_corpus
from mutkern.files import write_atomically
from mutkern.model import CandidateVerdict, Obstacle
from mutkern.mutate.mutants import Mutant, make_mutants
from mutkern.mutate.rule_files import load_rules
from mutkern.report.schema import to_json
from mutkern.verification.batch import judge_all
from mutkern.verification.task import Rules, Task, read_candidate
from mutkern.witness.store import FILE
from mutkern.workers.pool import Pool

KDA = Path(__file__).parents[1] / "tests" / "kda_in_pytorch.py"
CORPORA = ("core", "serving", "contest", "kda", "kda_bf16")
WITHOUT = ", without stored witnesses"
PARTS = ("bundled", "kda-right", "kda-wrong", "faults")


@dataclass(frozen=True)
class Kernel:
    part: str
    name: str
    problem: Path
    sources: Sequence[tuple[str, str]]


def bundled(problems: Sequence[LoadedProblem]) -> Iterator[Kernel]:
    for loaded in problems:
        for original in loaded.originals:
            yield Kernel("bundled", f"{loaded.problem.name}/{original.name}", loaded.folder, original.sources)


def in_pytorch(problems: Sequence[LoadedProblem]) -> Iterator[Kernel]:
    kernels, text = runpy.run_path(str(KDA)), KDA.read_text()
    for loaded in (loaded for loaded in problems if loaded.problem.name == "kda"):
        for kind in ("RIGHT", "WRONG"):
            for name in kernels[kind]:
                sources = [("candidate.py", f"{text}\nkernel = {kind}[{name!r}]\n")]
                yield Kernel(f"kda-{kind.lower()}", name, loaded.folder, sources)


def draw_faults(problems: Sequence[LoadedProblem], size: int, seed: int) -> list[tuple[LoadedProblem, str]]:
    """Draws among the edits that have a stored witness. A larger sample starts with the smaller one."""
    edits = {rule.name for rule in load_rules([]) if not (rule.benign or rule.wrapper)}
    stored = [
        (loaded, name)
        for loaded in problems
        for name, record in json.loads((loaded.folder / FILE).read_text())["mutants"].items()
        if record["witnesses"] and name.rpartition("-")[0] in edits
    ]
    random.Random(seed).shuffle(stored)
    return stored[:size]


def mutants_named(folder: Path, names: set[str]) -> list[Mutant]:
    return [mutant for mutant in make_mutants(load_corpus(folder)[0], load_rules([])) if mutant.id in names]


def faults(drawn: Sequence[tuple[LoadedProblem, str]], pool: Pool) -> Iterator[Kernel]:
    work = [
        (folder, {name for _, name in drawn}) for folder in sorted({loaded.folder for loaded, _ in drawn})
    ]
    mutants = {}
    for (folder, _), found in zip(work, pool.map("Mutating", mutants_named, work), strict=True):
        assert isinstance(found, list), found
        mutants |= {(folder, mutant.id): mutant for mutant in found}
    for loaded, name in drawn:
        sources = mutants[loaded.folder, name].program.sources
        yield Kernel("faults", f"{loaded.problem.name}/{name}", loaded.folder, sources)


def without_witnesses(kernel: Kernel, out: Path) -> Kernel:
    if not (copy := out / "problems" / kernel.problem.name).exists():
        shutil.copytree(kernel.problem, copy, ignore=shutil.ignore_patterns(FILE, "__pycache__"))
    return replace(kernel, part=kernel.part + WITHOUT, problem=copy)


def written(kernel: Kernel, out: Path) -> Path:
    folder = out / "candidates" / re.sub(r"\W+", "-", kernel.name)
    for name, text in kernel.sources:
        write_atomically(folder / name, text.encode())
    return folder / kernel.sources[0][0]


def is_wrong(part: str) -> bool:
    return part.startswith(("kda-wrong", "faults"))


def summary(kernels: Sequence[Kernel], results: dict[tuple[str, str], Any]) -> Iterator[str]:
    for part in sorted({kernel.part for kernel in kernels}):
        names = [kernel.name for kernel in kernels if kernel.part == part]
        done = {name: results[part, name] for name in names if (part, name) in results}
        verdicts = collections.Counter(result["verdict"] for result in done.values())
        seconds = [result["seconds"] for result in done.values()] or [0.0]
        yield (
            f"{part}: {len(done)} of {len(names)} judged: {dict(verdicts)}; "
            f"median {statistics.median(seconds):.1f} s, longest {max(seconds):.1f} s"
        )
        wanted = CandidateVerdict.WRONG if is_wrong(part) else CandidateVerdict.PASSED
        for name, result in done.items():
            if result["verdict"] != wanted:
                yield f"    {name}: {result['verdict']} {result['detail']} {' '.join(result['notes'])}"


@click.command()
@click.option("--out", required=True, type=click.Path(path_type=Path))
@click.option(
    "--corpus", "corpora", multiple=True, default=CORPORA, help="Repeatable. Default: all but hopper."
)
@click.option("--part", "parts", multiple=True, default=PARTS, type=click.Choice(PARTS), help="Repeatable.")
@click.option("--faults", "size", default=300, help="The size of the sample of stored faults.")
@click.option("--seed", default=0)
@click.option("--witnesses", default="both", type=click.Choice(["with", "without", "both"]))
@click.option("--only", default="", metavar="REGEX", help="Only kernels with such a name.")
@click.option("--seconds", default=0, help="Stop after this time, and print what is known.")
@click.option("--timeout", default=300.0, help="The limit for one candidate.")
@click.option("--device", default="auto")
@click.option("-j", "--jobs", type=int)
def main(
    out: Path,
    corpora: Sequence[str],
    parts: Sequence[str],
    size: int,
    seed: int,
    witnesses: str,
    only: str,
    seconds: int,
    timeout: float,
    device: str,
    jobs: int | None,
) -> None:
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(seconds)
    (out := out.absolute()).mkdir(parents=True, exist_ok=True)
    (log := out / "results.jsonl").touch()
    rows = (json.loads(line) for line in log.read_text().splitlines() if line.endswith("}"))
    results = {(row["part"], row["candidate"]): row for row in rows if row["obstacle"] != Obstacle.MACHINE}
    kernels: list[Kernel] = []
    with contextlib.suppress(KeyboardInterrupt), workers(device, jobs, None) as (target, pool):
        problems = [loaded for corpus in corpora for loaded in load_corpus(corpus)]
        click.echo(f"{environment_of(target, pool).hardware}, {pool.size} workers")
        drawn = draw_faults(problems, size * ("faults" in parts), seed)
        for kernel in (*bundled(problems), *in_pytorch(problems), *faults(drawn, pool)):
            if kernel.part in parts and re.search(only, kernel.name):
                kernels += [kernel] * (witnesses != "without" or not is_wrong(kernel.part))
                kernels += [without_witnesses(kernel, out)] * (witnesses != "with" and is_wrong(kernel.part))
        due = [kernel for kernel in kernels if (kernel.part, kernel.name) not in results]
        rules = Rules(timeout=timeout, keeps_files=False)
        tasks = [Task(k.name, read_candidate(written(k, out)), k.problem, rules, target) for k in due]
        for index, finding in judge_all(tasks, pool):
            row = results[due[index].part, due[index].name] = to_json(finding.result) | {
                "part": due[index].part
            }
            with log.open("a") as file:
                file.write(f"{json.dumps(row)}\n")
    signal.alarm(0)
    click.echo("\n".join(summary(kernels, results)))


if __name__ == "__main__":
    from verify_corpora import main as command  # workers cannot import a function of __main__

    command()
