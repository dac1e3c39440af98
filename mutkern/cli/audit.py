"""The commands that run a user's checker or tests."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import click

import mutkern
from mutkern.cli import option
from mutkern.cli.progress import progress_display
from mutkern.command import Command
from mutkern.errors import IncompleteError
from mutkern.report import text
from mutkern.report.comparison import comparison_summary
from mutkern.report.gate import gate_failures
from mutkern.report.library import library_headline, library_summary

_GATE_FAILED = 1
_PERCENT = click.FloatRange(0, 100)


class _PassingOn(click.Command):
    """What follows `--` is pytest's, once there are tests for it."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        is_library = any(word.partition("=")[0] == "--mutate" for word in args)
        end = args.index("--") if is_library and "--" in args else len(args)
        ctx.meta["pytest_args"] = args[end + 1 :]
        return super().parse_args(ctx, args[:end])


def _harness(function: option.Function) -> option.Function:
    @functools.wraps(function)
    def with_command(command: str | None, accept: str | None, reject: str | None, **options: Any) -> Any:
        if command is None and (accept or reject):
            raise click.UsageError("--accept and --reject go with --command")
        return function(
            command=None if command is None else Command(command, accept=accept, reject=reject), **options
        )

    decorated: option.Function = with_command
    for name, metavar, help in (
        ("--reject", "REGEX", "The command rejects a kernel if its output has this."),
        (
            "--accept",
            "REGEX",
            "The command accepts a kernel only if its output has this, whatever it exits with.",
        ),
        (
            "--command",
            "LINE",
            "A program as the checker, such as 'python eval.py {solution}'. Exit code 0 accepts.",
        ),
    ):
        decorated = click.option(name, metavar=metavar, help=help)(decorated)
    return click.option(
        "--mutate",
        multiple=True,
        metavar="FILE",
        help="A library's file with kernels, which its tests check. Repeatable.",
    )(decorated)


@click.command(cls=_PassingOn)
@click.argument("checkers", nargs=-1, metavar="CHECKER... | TESTS... [-- PYTEST_ARGS]")
@functools.partial(option.selection, needs_corpus=False)
@_harness
@click.option(
    "--out", default="mutkern.out", show_default=True, metavar="DIR", help="Where report.json goes."
)
@option.device
@option.jobs
@option.sample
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
@click.option("--min-detection", type=_PERCENT, metavar="PCT", help="Fail below this detection rate.")
@click.option("--max-false-kills", type=_PERCENT, metavar="PCT", help="Fail above this false-kill rate.")
def audit(
    checkers: tuple[str, ...],
    corpus: Any,
    mutate: tuple[str, ...],
    command: Command | None,
    min_detection: float | None,
    max_false_kills: float | None,
    **options: Any,
) -> None:
    """Run a checker on every fault and control.

    CHECKER is a Python file with check(kernel) or check(kernel, problem), or a bundled one such as
    kernelbench or strict. Several are compared on the same faults.

    With --mutate, the faults are made in a library's own files, and its pytest TESTS are the checker.
    """
    given: list[Any] = [*checkers, *([command] if command else [])]
    if not given or not (corpus or mutate):
        raise click.UsageError("Give a CHECKER and --corpus, or TESTS and --mutate.")
    place = Path(options["out"], "report.json")
    with progress_display() as progress:
        if mutate:
            if options.pop("repeats") > 1:
                raise click.UsageError("--repeats does not go with --mutate")
            tests, passed_on = _tests(checkers, command)
            report = mutkern.audit_library(
                tests, mutate, corpus=corpus, progress=progress, **passed_on, **options
            )
            summary = f"{library_summary(report)}\n\n{library_headline(report)} Report: {place}"
        elif len(given) > 1:
            report = mutkern.compare_checkers(given, corpus, progress=progress, **options)
            summary = f"{comparison_summary(report)}\n\nReports: {place.with_name('comparison.json')}, and a folder for each."
        else:
            report = mutkern.run_audit(given[0], corpus, progress=progress, **options)
            summary = f"{text.audit_summary(report, option.folder(corpus))}\n\n{text.headline(report)} Report: {place}"
    click.echo(summary)
    if not report["complete"]:
        raise SystemExit(IncompleteError.exit_code)
    _gate(report, min_detection, max_false_kills)


def _tests(paths: tuple[str, ...], command: Command | None) -> tuple[Any, dict[str, Any]]:
    if bool(paths) == bool(command):
        raise click.UsageError("Give either TESTS or --command.")
    return command or paths, {"pytest_args": click.get_current_context().meta["pytest_args"]}


def _gate(report: dict[str, Any], *thresholds: float | None) -> None:
    failures = [
        (f"{own['name']}: " if own else "") + failure
        for own in report.get("checkers", [{}])
        for failure in gate_failures(report | own, *thresholds)
    ]
    if any(threshold is not None for threshold in thresholds):
        failures += [f"{name}: {reason}" for name, reason in report.get("unusable", {}).items()]
    for failure in failures:
        click.echo(f"GATE FAILED: {failure}.")
    if failures:
        raise SystemExit(_GATE_FAILED)


@click.command(cls=_PassingOn)
@click.argument("tests", nargs=-1, metavar="TESTS... [-- PYTEST_ARGS]")
@_harness
@click.option("--out", default="corpus", show_default=True, metavar="DIR", help="Where the problems go.")
@option.device
@option.jobs
def init(
    tests: tuple[str, ...], mutate: tuple[str, ...], command: Command | None, out: str, **options: Any
) -> None:
    """Draft a problem for each function that a library's tests call."""
    if not mutate:
        raise click.UsageError("Name the library's file with --mutate.")
    harness, passed_on = _tests(tests, command)
    with progress_display() as progress:
        result = mutkern.draft_problems(harness, mutate, out, progress=progress, **passed_on, **options)
    for path in result["problems"]:
        click.echo(f"Wrote {path}")
    for function, reason in result["left_out"].items():
        click.echo(f"No draft for {function}: {reason}.")
    click.echo(f"Widen each to all that its function must handle, then audit with --corpus {out}")
