"""The commands that work on stored reports."""

from dataclasses import replace
from pathlib import Path

import click

import mutkern
from mutkern.cli import option, outcome
from mutkern.cli.verify import deliver
from mutkern.report.reading import folder_of
from mutkern.report.verification_shards import is_verification


@click.command()
@click.argument("shards", nargs=-1, required=True, type=click.Path(), metavar="DIR...")
@click.option("--out", required=True, type=option.FOLDER, metavar="DIR", help="Where the whole report goes.")
@outcome.options
def merge(shards: tuple[str, ...], out: str, outcome: outcome.Outcome) -> None:
    """Join the reports of shards.

    Each DIR is the --out of `mutkern audit --shard K/N` or `mutkern verify --shard K/N`. All N must be there,
    and be of the same run.
    """
    if any(map(is_verification, shards)):
        if outcome.min_detection or outcome.max_false_kills or outcome.baseline or outcome.formats:
            raise click.UsageError("the gate and --format are for audits, and these are shards of verify")
        deliver(mutkern.merge_shards(shards, out), Path(out), outcome.verbose)
    outcome.deliver(mutkern.merge_shards(shards, out), Path(out))


@click.command()
@click.argument("source", default="mutkern.out", type=click.Path(), metavar="[REPORT]")
@click.option("--out", type=option.FOLDER, metavar="DIR", help="Where the files go. Default: beside REPORT.")
@outcome.options
def report(source: str, out: str | None, outcome: outcome.Outcome) -> None:
    """Rebuild the page and other formats from a report, or gate on it.

    REPORT is a report.json or comparison.json, or its folder. Default: the `out` of the settings, or
    else mutkern.out.
    """
    stored, outcome = folder_of(source), replace(outcome, formats=("html", *outcome.formats))
    outcome.deliver(source, Path(out or stored), stored=stored)
