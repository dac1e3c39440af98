"""The simulator against Triton's interpreter, on the same kernels and inputs, on one core.

    python benchmarks/simulator.py

Each time is the least of several calls of the launch code, after one that compiles.
"""

from __future__ import annotations

import os
import subprocess
import sys
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import torch
from tabulate import tabulate

from mutkern.corpus.loader import load_problem
from mutkern.device import choose, open_device
from mutkern.device.base import RunOptions
from mutkern.device.runner import Runner, as_tuple

ROOT = Path(__file__).parents[1]
CASES = {
    "softmax, a row at once": ("examples/softmax", {"M": 64, "N": 1000}),
    "softmax, in tiles of 64": ("corpora/core/softmax", {"M": 64, "N": 1000}),
    "matmul": ("corpora/core/matmul", {"M": 128, "N": 128, "K": 128}),
    "recurrent KDA": ("corpora/kda", {"B": 1, "T": 128, "H": 2, "K": 64, "V": 64}),
}


def seconds(name: str) -> float:
    torch.set_num_threads(1)
    folder, dims = CASES[name]
    loaded = load_problem(ROOT / folder)
    (program,) = (original for original in loaded.originals if "@triton.jit" in original.sources[0][1])
    inputs, runner = loaded.problem.sample(**dims), Runner(program, open_device(choose("cpu")))
    interpreted = program.load()
    call: Callable[[], Any] = (
        (lambda: interpreted(*inputs))
        if os.environ.get("TRITON_INTERPRET")
        else lambda: runner(inputs, RunOptions())[0]
    )
    assert loaded.problem.reference is not None
    expected = as_tuple(loaded.problem.reference(*(x.double() for x in inputs)))
    for actual, wanted in zip(as_tuple(call()), expected, strict=True):
        assert (actual - wanted).abs().max() <= 2e-3 * wanted.abs().max()
    timer = timeit.Timer(call)
    return min(timer.repeat(max(3, int(2 / timer.timeit(1))), 1))


@click.command()
@click.option("--only", hidden=True)
def main(only: str | None) -> None:
    if only:
        return click.echo(seconds(only))
    rows = []
    for name, (_, dims) in CASES.items():
        words, others = [sys.executable, "-W", "ignore", __file__, "--only", name], os.environ
        slow, fast = (
            float(subprocess.check_output(words, env=others | {"TRITON_INTERPRET": on})) for on in ("1", "")
        )
        rows.append(
            [name, " ".join(f"{k}={v}" for k, v in dims.items()), 1e3 * slow, 1e3 * fast, slow / fast]
        )
    click.echo(
        tabulate(rows, ["kernel", "sizes", "interpreter, ms", "simulator, ms", "ratio"], floatfmt=".1f")
    )


if __name__ == "__main__":
    main()
