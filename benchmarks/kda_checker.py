"""Tries a KDA checker on right and wrong PyTorch implementations that were written without sight of it.

python benchmarks/kda_checker.py examples/kda/strong/checker.py
"""

from __future__ import annotations

import runpy
from collections.abc import Callable
from pathlib import Path

import click

KERNELS = Path(__file__).parents[1] / "tests" / "kda_in_pytorch.py"


def is_accepted(check: Callable[..., object], kernel: object) -> bool:
    try:
        return check(kernel) is not False
    except AssertionError:
        return False


@click.command()
@click.argument("checker")
def main(checker: str) -> None:
    check, kernels = runpy.run_path(checker)["check"], runpy.run_path(str(KERNELS))
    for kind, wanted in (("RIGHT", True), ("WRONG", False)):
        mistakes = [name for name, kernel in kernels[kind].items() if is_accepted(check, kernel) != wanted]
        click.echo(f"{kind.lower()}: {len(mistakes)} of {len(kernels[kind])} misjudged {mistakes}")


if __name__ == "__main__":
    main()
