"""Mutants a second, from source to verdict with an empty cache, and the time of each stage.

    python benchmarks/throughput.py core --language cuda --load-inline
    python benchmarks/throughput.py corpora

The baseline builds one softmax extension on each core at once, each in a process of its own, and checks it.
"""

from __future__ import annotations

import collections
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import click
from tabulate import tabulate

import mutkern
from mutkern import selection
from mutkern.report import summary, text
from mutkern.report.reading import read_report
from mutkern.workers.forkserver_client import ForkServerClient

ROOT = Path(__file__).parents[1]
CHECKER = ROOT / "examples" / "generic" / "checker.py"
EXTENSION = ROOT / "benchmarks" / "kernelbench_solutions" / "level_1_problem_23_sample_0_kernel.py"
CHECK = """
x = torch.randn(8, 256, device="cuda")
assert torch.allclose(ModelNew()(x), x.softmax(-1), atol=1e-5)
"""


def audit(corpus: str, language: str | None, **options: Any) -> None:
    stages, last, select = collections.defaultdict[str, float](float), time.perf_counter(), selection.select
    started = last

    def progress(stage: str, done: int, total: int) -> None:
        nonlocal last
        now = time.perf_counter()
        stages[stage.partition(",")[0] if done else "In the controller"] += now - last
        last = now

    def in_language(mutants: list[Any], *rest: Any) -> list[Any]:
        return select([mutant for mutant in mutants if language in (None, mutant.language)], *rest)

    try:
        with (
            mock.patch.object(selection, "select", in_language),
            mock.patch.object(
                ForkServerClient, "fork", autospec=True, side_effect=ForkServerClient.fork
            ) as fork,
        ):
            report = read_report(mutkern.run_audit(CHECKER, corpus, progress=progress, **options))
        progress("", 0, 0)
    finally:  # an interrupted run still shows where its time went
        click.echo(tabulate(stages.items(), ["stage", "seconds"], floatfmt=".1f"))
    variants, seconds = len(report.entries), last - started
    click.echo(f"{text.device_line(report.environment)}\n{summary.headline(report)}")
    click.echo(f"Workers started, with those that replaced others: {fork.call_count}")
    click.echo(f"mutkern: {variants} variants in {seconds:.0f} s, {variants / seconds:.1f} a second")


def build_extensions(folder: Path, jobs: int) -> None:
    words, started = [sys.executable, "-c", EXTENSION.read_text() + CHECK], time.perf_counter()
    places = ({"TORCH_EXTENSIONS_DIR": str(folder / f"build{i}"), "MAX_JOBS": "1"} for i in range(jobs))
    processes = [subprocess.Popen(words, env=os.environ | place) for place in places]
    if any([process.wait() for process in processes]):  # noqa: C419, since all must be waited for
        raise click.ClickException("load_inline failed. It needs a GPU, nvcc and ninja")
    seconds = time.perf_counter() - started
    click.echo(f"load_inline: {jobs} builds in {seconds:.0f} s, {jobs / seconds:.2f} a second")


@click.command()
@click.argument("corpus")
@click.option("--language", type=click.Choice(["cuda", "triton", "python"]))
@click.option("--explain", is_flag=True, help="Also find the cause of each miss.")
@click.option("--load-inline", is_flag=True, help="Also measure the baseline.")
@click.option("-j", "--jobs", default=len(os.sched_getaffinity(0)))
@click.option("--keep", type=click.Path(path_type=Path), help="A new folder for the cache and the report.")
def main(
    corpus: str, language: str | None, explain: bool, load_inline: bool, jobs: int, keep: Path | None
) -> None:
    if keep and keep.exists():
        raise click.ClickException(f"{keep} exists, and the cache must be empty")
    with tempfile.TemporaryDirectory() as temporary:
        folder = (keep or Path(temporary)).resolve()
        # The driver has a cache of its own for what it assembles.
        os.environ.update(MUTKERN_CACHE=str(folder / "cache"), CUDA_CACHE_PATH=str(folder / "driver"))
        audit(corpus, language, explain=explain, jobs=jobs, out=keep and folder / "report")
        if load_inline:
            build_extensions(Path(temporary), jobs)


if __name__ == "__main__":
    main()
