"""The commands that run a user's checker or tests."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

import mutkern
from mutkern.cli import library_options, option, outcome
from mutkern.cli.progress import progress_display
from mutkern.command import Command
from mutkern.errors import Halted, IncompleteError, MutkernError
from mutkern.files import bundled_checkers
from mutkern.report import earlier
from mutkern.report.schema import to_json

_OUT = "mutkern.out"
_GO_ON = "The verdicts so far are kept: run it again with --resume."


class Superseding(click.Command):
    """A wrong option ends an audit before the API is called, and must not leave an earlier report current."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except (click.UsageError, MutkernError):
            _supersede(self._out_among(ctx, args))
            raise

    def invoke(self, ctx: click.Context) -> Any:
        _supersede(ctx.params["out"])
        return super().invoke(ctx)

    def _out_among(self, ctx: click.Context, args: list[str]) -> str:
        only_out = click.Command(None, params=[p for p in self.params if p.name == "out"])
        lenient: dict[str, Any] = {"ignore_unknown_options": True, "resilient_parsing": True}
        found = only_out.make_context(None, list(args), **lenient)
        is_given = found.get_parameter_source("out") is ParameterSource.COMMANDLINE
        return str(found.params["out"] if is_given else (ctx.default_map or {}).get("out", _OUT))


class _Audit(Superseding, library_options.WithPytestArgs):
    pass


@contextlib.contextmanager
def resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise IncompleteError(f"interrupted. {_GO_ON}") from None
    except Halted as error:
        raise IncompleteError(f"{error}. {_GO_ON}") from None


def _supersede(out: str) -> None:
    with contextlib.suppress(MutkernError):  # a folder that cannot be written to gets its own message later
        earlier.supersede(Path(out))


@click.command(cls=_Audit)
@click.argument(
    "checkers",
    nargs=-1,
    metavar="CHECKER... | TESTS... [-- PYTEST_ARGS]",
    shell_complete=option.completing(bundled_checkers, with_paths=True),
)
@functools.partial(option.selection, needs_corpus=False)
@option.sample
@click.option(
    "--within",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help="Audit as large a random sample as fits in this time. --resume goes on from there.",
)
@click.option("--stratify", is_flag=True, help="Give each family its exact share of the sample.")
@click.option(
    "--seed", default=0, metavar="S", help="Seeds the checker's generators and the sample. Default: 0."
)
@click.option(
    "--since",
    metavar="REF",
    help="Only kernel lines changed since this git commit; all, if the checker may have changed.",
)
@library_options.mutate
@library_options.build
@library_options.precision
@library_options.variations
@library_options.command
@click.option(
    "--out",
    default=_OUT,
    type=option.FOLDER,
    metavar="DIR",
    help="Where the report goes. Default: mutkern.out.",
)
@outcome.options
@option.device
@option.jobs
@option.spreading
@click.option(
    "--incremental", is_flag=True, help="Reuse the verdicts in --out whose checker and kernel are unchanged."
)
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help="Limit on one run of the checker. Default: 120, plus 100 times that of a run on a correct kernel.",
)
@click.option(
    "--repeats",
    default=1,
    type=click.IntRange(1),
    metavar="N",
    help="Run the checker N times on each, with other seeds, and give the odds of a rejection.",
)
@click.option(
    "--explain/--no-explain",
    default=True,
    help="Find the cause of each miss, and the tolerance curve. On by default.",
)
def audit(
    checkers: tuple[str, ...],
    corpus: Any,
    mutate: tuple[str, ...],
    build: str | None,
    precision: str | None,
    variations: int | None,
    legal: tuple[str, ...],
    command: Command | None,
    outcome: outcome.Outcome,
    **options: Any,
) -> None:
    """Run a checker on every fault and control.

    CHECKER is a Python file with check(kernel) or check(kernel, problem), or a bundled one such as
    kernelbench or strict. Several are compared on the same faults. A fault is a kernel that is proved wrong,
    and a control one that is edited but still correct.

    With --mutate, the faults are made in a library's own files, and its pytest TESTS are the checker.

    Defaults can be set under [tool.mutkern] in pyproject.toml.

    \b
    mutkern audit kernelbench --corpus kda --sample 40
    mutkern audit checker.py --corpus kernels --min-detection 90
    mutkern audit tests --mutate pkg/ops.py -- -k small
    mutkern audit --command ./check --mutate scan.cu --build make
    """
    given: list[Any] = [*checkers, *([command] if command else [])]
    if not given or not (corpus or mutate):
        raise click.UsageError("Give a CHECKER and --corpus, or TESTS and --mutate.")
    if len(given) > 1 and not mutate and outcome.baseline is not None:
        raise click.UsageError("--baseline is for one checker.")
    if build is not None and not mutate:
        raise click.UsageError("--build goes with --mutate.")
    if precision and not mutate:
        raise click.UsageError("--precision goes with --mutate. A problem declares its own.")
    if (variations is not None or legal) and not mutate:
        raise click.UsageError("--variations and --legal go with --mutate. A problem declares what is legal.")
    options["baseline"] = outcome.baseline and to_json(outcome.baseline)
    with resumable(), progress_display(options["within"]) as progress:
        options["interim"] = progress.show
        if mutate:
            options |= library_options.tests(checkers, command) | {"precision": precision, "build": build}
            options |= library_options.search(variations, legal)
            report = mutkern.audit_library(mutate=mutate, corpus=corpus, progress=progress, **options)
        elif len(given) > 1:
            report = mutkern.compare_checkers(given, corpus, progress=progress, **options)
        else:
            report = mutkern.run_audit(given[0], corpus, progress=progress, **options)
    outcome.deliver(report, Path(options["out"]), None if mutate else option.folder(corpus))


@click.command(cls=library_options.WithPytestArgs)
@click.argument("tests", nargs=-1, type=click.Path(), metavar="TESTS... [-- PYTEST_ARGS]")
@library_options.mutate
@library_options.command
@click.option(
    "--out",
    default="corpus",
    type=option.FOLDER,
    metavar="DIR",
    help="Where the problems go. Default: corpus.",
)
@option.device
@option.jobs
def init(
    tests: tuple[str, ...], mutate: tuple[str, ...], command: Command | None, out: str, **options: Any
) -> None:
    """Draft a problem for each function that a library's tests call."""
    if not mutate:
        raise click.UsageError("Name the library's file with --mutate.")
    options |= library_options.tests(tests, command)
    with progress_display() as progress:
        result = mutkern.draft_problems(mutate=mutate, out=out, progress=progress, **options)
    for path in result["problems"]:
        click.echo(f"Wrote {path}")
    for function, reason in result["left_out"].items():
        click.echo(f"No draft for {function}: {reason}.")
    click.echo(f"Widen each to all that its function must handle, then audit with --corpus {out}")
