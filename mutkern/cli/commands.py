"""The commands and their options."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click
from tabulate import tabulate

import mutkern
from mutkern.cli.progress import progress_display
from mutkern.errors import MutkernError
from mutkern.report import text
from mutkern.report.suite import suite_summary

_INCOMPLETE = 4
_Command = TypeVar("_Command", bound=Callable[..., Any])

_corpus = click.option(
    "--corpus",
    required=True,
    metavar="DIR",
    help="A folder of problems, or a bundled one: core, contest, kda, kda_bf16.",
)
_rules = click.option("--rules", multiple=True, metavar="DIR", help="Also use the rules in this folder.")
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_device = click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "cuda"]),
    default="auto",
    help="cuda is the GPU, cpu the simulator. auto takes the GPU if there is one.",
)
_jobs = click.option(
    "-j", "--jobs", type=click.IntRange(1), help="Worker processes. Default: one a core, up to 16."
)
_sample = click.option(
    "--sample", type=click.IntRange(1), metavar="N", help="N mutants, and that share of the controls."
)


def _selection(command: _Command) -> _Command:
    command = click.option("--rule", multiple=True, metavar="GLOB", help="Only these rules. Repeatable.")(
        _rules(command)
    )
    return _corpus(
        click.option("--family", multiple=True, metavar="F", help="Only this family. Repeatable.")(command)
    )


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except MutkernError as error:
            click.echo(f"error: {error}".replace(f" {Path.cwd()}/", " "), err=True)
            ctx.exit(error.exit_code)
        except KeyboardInterrupt:
            click.echo("Interrupted. Compiled code and finished searches are kept.", err=True)
            ctx.exit(_INCOMPLETE)


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(mutkern.__version__, prog_name="mutkern")
def main() -> None:
    """Measures a GPU kernel checker: how many wrong kernels it accepts, and how many right ones it rejects.

    Exit codes: 0 done; 2 bad usage or input; 3 the checker rejects every correct implementation or
    never calls the kernel; 4 incomplete.
    """


@main.command()
@click.argument("checker")
@_selection
@click.option(
    "--out", default="mutkern.out", show_default=True, metavar="DIR", help="Where report.json goes."
)
@_device
@_jobs
@_sample
@click.option("--seed", default=0, help="Seeds the checker's generators and the sample.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help="Limit on one run of the checker.",
)
@click.option(
    "--repeats",
    default=1,
    type=click.IntRange(1),
    metavar="N",
    help="Run the checker N times on each, with other seeds, and give the odds of a rejection.",
)
@click.option(
    "--explain/--no-explain", default=True, help="Find the cause of each miss, and the tolerance curve."
)
def audit(checker: str, corpus: str, out: str, **options: Any) -> None:
    """Run CHECKER on every fault and control.

    CHECKER is a Python file with check(kernel) or check(kernel, problem).
    """
    with progress_display() as progress:
        report = mutkern.run_audit(checker, corpus, out=out, progress=progress, **options)
    click.echo(text.audit_summary(report, Path(corpus)))
    click.echo(f"\n{text.headline(report)} Report: {Path(out, 'report.json')}")
    if not report["complete"]:
        raise SystemExit(_INCOMPLETE)


@main.command()
@_selection
@click.option("--out", required=True, metavar="DIR", help="Where checker.py and suite.json go.")
@click.option(
    "--minimise",
    type=click.Choice(["inputs", "time"]),
    default="inputs",
    help="What there should be least of. Default: inputs.",
)
@click.option(
    "--budget", type=click.IntRange(1), metavar="N", help="Detect the most faults that N inputs can."
)
@click.option("--extend", metavar="CHECKER", help="Only the inputs to add to this checker.")
@click.option(
    "--schedules", is_flag=True, help="The checker also perturbs schedules, where mutkern is installed."
)
@click.option(
    "--score",
    type=click.Choice(["all", "lines", "none"]),
    default="all",
    help="lines holds out 30% of lines and controls, and audits the checker on them. all, the default, also "
    "leaves each implementation out in turn. none fits to everything.",
)
@click.option(
    "--time-limit",
    type=click.FloatRange(0, min_open=True),
    default=60.0,
    metavar="SECONDS",
    help="Limit on one run of the solver.",
)
@_device
@_jobs
@_sample
@click.option("--seed", default=0, help="Seeds what is held out, and the sample.")
def suite(corpus: str, out: str, **options: Any) -> None:
    """Build the smallest checker that detects the faults."""
    with progress_display() as progress:
        report = mutkern.build_suite(corpus, out, progress=progress, **options)
    click.echo(suite_summary(report, Path(corpus), Path(out)))
    if not report["complete"]:
        raise SystemExit(_INCOMPLETE)


@main.command()
@_selection
@click.option(
    "--budget",
    type=click.IntRange(1),
    metavar="N",
    help="Inputs to try for each mutant. Default: 200, or 800 if its outputs change.",
)
@_device
@_jobs
@_json
def witness(corpus: str, as_json: bool, **options: Any) -> None:
    """Search for inputs that prove mutants wrong.

    They are saved with the corpus. Run it again to resume, or with a larger budget to search further.
    """
    with progress_display() as progress:
        result = mutkern.find_witnesses(corpus, progress=progress, **options)
    _print(result, as_json, lambda: text.witness_summary(result, Path(corpus)))
    if not result["complete"]:
        raise SystemExit(_INCOMPLETE)


@main.command(name="list")
@_selection
@_json
def list_(corpus: str, as_json: bool, **options: Any) -> None:
    """List the mutants and controls of a corpus."""
    mutants = mutkern.list_mutants(corpus, **options)
    _print(mutants, as_json, lambda: text.listing(mutants, Path(corpus)))


@main.command()
@click.argument("id")
@_corpus
@_rules
@_json
def show(id: str, corpus: str, as_json: bool, **options: Any) -> None:
    """Show one mutant: its rule, diff and witness. ID may be any unique part of an id."""
    mutant = mutkern.show_mutant(id, corpus, **options)
    _print(mutant, as_json, lambda: text.mutant_page(mutant, Path(corpus)))


@main.command()
@click.argument("id")
@_corpus
@_rules
@_device
@click.option("--shrink/--no-shrink", default=True, help="Make the input as small and plain as it can be.")
@click.option("--export", metavar="FILE", help="Save the inputs, expected and actual for torch.load.")
def replay(id: str, corpus: str, **options: Any) -> None:
    """Run one mutant on its witness, and show expected against actual."""
    click.echo(text.replay_page(mutkern.replay(id, corpus, **options), Path(corpus)))


@main.command()
@_rules
@_json
def rules(as_json: bool, **options: Any) -> None:
    """List the rules."""
    found = mutkern.list_rules(**options)
    ordered = sorted(found, key=lambda rule: (rule["family"], rule["benign"]))
    rows = [
        [r["name"], r["family"], "benign" if r["benign"] else "fault", " ".join(r["languages"]), r["summary"]]
        for r in ordered
    ]
    _print(found, as_json, lambda: tabulate(rows, ["rule", "family", "kind", "languages", "summary"]))


@main.command()
@_device
@_json
def doctor(as_json: bool, **options: Any) -> None:
    """Check that this machine can compile and run kernels."""
    result = mutkern.doctor(**options)
    _print(result, as_json, lambda: text.doctor_page(result))
    if any(result["checks"].values()):
        raise SystemExit(MutkernError.exit_code)


def _print(data: object, as_json: bool, render: Callable[[], str]) -> None:
    click.echo(json.dumps(data, indent=1) if as_json else render())
