"""The commands and their options."""

import gc
import os
import signal
import traceback
from pathlib import Path
from typing import Any

import click
from tabulate import tabulate

import mutkern
from mutkern.cli import config, option
from mutkern.cli.audit import audit, init
from mutkern.cli.mutants import list_, replay, show
from mutkern.cli.progress import progress_display
from mutkern.cli.reports import merge, report
from mutkern.cli.timers import audit_timer
from mutkern.cli.verify import verify
from mutkern.errors import IncompleteError, MutkernError
from mutkern.installation import explaining_old_packages
from mutkern.report import text
from mutkern.report.suite import suite_summary
from mutkern.words import printable


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with explaining_old_packages():
                return super().invoke(ctx)
        except MutkernError as error:
            click.echo(printable(f"error: {error}").replace(f" {Path.cwd()}/", " "), err=True)
            ctx.exit(error.exit_code)
        except KeyboardInterrupt:
            click.echo("Interrupted. Compiled code and finished searches are kept.", err=True)
            ctx.exit(IncompleteError.exit_code)
        except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except Exception:  # Python's own exit code would be 1, which says that a gate has failed
            click.echo(traceback.format_exc(), err=True)
            click.echo("error: this is a bug in mutkern. Please report it.", err=True)
            ctx.exit(os.EX_SOFTWARE)


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(mutkern.__version__, prog_name="mutkern")
@click.pass_context
def main(context: click.Context) -> None:
    """Measures a GPU kernel checker: how many wrong kernels it accepts, and how many right ones it rejects.

    Exit codes: 0 done; 1 a gate failed; 2 bad usage or input; 3 the checker rejects every correct
    implementation or never calls the kernel; 4 incomplete; 70 an internal error.
    """
    name = str(context.invoked_subcommand)
    context.default_map = {name: config.defaults(main, name)}
    # A CI runner cancels a job with SIGTERM.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.set_threshold(100_000)  # at Python's own rate, collections take a third of the time of importing torch


for command in (audit, audit_timer, init, list_, merge, replay, report, show, verify):
    main.add_command(command)


@main.command()
@option.selection
@click.option(
    "--out", required=True, type=option.FOLDER, metavar="DIR", help="Where checker.py and suite.json go."
)
@click.option(
    "--minimise",
    type=click.Choice(["inputs", "time"]),
    default="inputs",
    help="What there should be least of. Default: inputs.",
)
@click.option(
    "--budget", type=click.IntRange(1), metavar="N", help="Detect the most faults that N inputs can."
)
@click.option(
    "--extend", type=click.Path(), metavar="CHECKER", help="Only the inputs to add to this checker."
)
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
    help="Limit on one run of the solver. Default: 60.",
)
@option.device
@option.jobs
@option.sample
@click.option("--seed", default=0, metavar="S", help="Seeds what is held out, and the sample. Default: 0.")
def suite(corpus: Any, out: str, **options: Any) -> None:
    """Build a small checker that detects the faults."""
    with progress_display() as progress:
        result = mutkern.build_suite(corpus, out, progress=progress, **options)
    click.echo(suite_summary(result, option.folder(corpus), Path(out)))
    if not result["complete"]:
        raise SystemExit(IncompleteError.exit_code)


@main.command()
@option.selection
@click.option(
    "--budget",
    type=click.IntRange(1),
    metavar="N",
    help="Inputs to try for each mutant. Default: 200, or 800 if its outputs change.",
)
@option.device
@option.jobs
@option.as_json
def witness(corpus: Any, as_json: bool, **options: Any) -> None:
    """Search for inputs that prove mutants wrong.

    They are saved with the corpus. Run it again to resume, or with a larger budget to search further.
    """
    with progress_display() as progress:
        result = mutkern.find_witnesses(corpus, progress=progress, **options)
    left_out = text.unaudited_table([(row["file"], row["reason"]) for row in result.get("unaudited", ())])
    option.echo(
        result,
        as_json,
        lambda: f"{text.witness_summary(result, option.folder(corpus))}\n\n{left_out}".rstrip(),
    )
    if not result["complete"]:
        raise SystemExit(IncompleteError.exit_code)


@main.command()
@option.rules
@option.as_json
def rules(as_json: bool, **options: Any) -> None:
    """List the rules."""
    found = mutkern.list_rules(**options)
    ordered = sorted(found, key=lambda rule: (rule["family"], rule["benign"]))
    rows = [
        [r["name"], r["family"], "benign" if r["benign"] else "fault", " ".join(r["languages"]), r["summary"]]
        for r in ordered
    ]
    option.echo(found, as_json, lambda: tabulate(rows, ["rule", "family", "kind", "languages", "summary"]))


@main.command()
@option.device
@option.as_json
def doctor(as_json: bool, **options: Any) -> None:
    """Check that this machine can compile and run kernels."""
    result = mutkern.doctor(**options)
    option.echo(result, as_json, lambda: text.doctor_page(result))
    if any(result["checks"].values()):
        raise SystemExit(MutkernError.exit_code)


@main.command()
@click.option("--clear", is_flag=True, help="Empty it.")
@option.as_json
def cache(as_json: bool, clear: bool) -> None:
    """Show the size of the cache, or clear it.

    MUTKERN_CACHE moves it, and MUTKERN_CACHE_LIMIT sets its limit, such as 500M.
    """
    result = mutkern.inspect_cache(clear=clear)
    size, limit = (f"{result[key] / 2**20:,.0f} MiB" for key in ("bytes", "limit"))
    option.echo(result, as_json, lambda: f"{result['folder']}: {size}, of at most {limit}")
