"""What `audit`, `merge` and `report` do with a report: print it, write other formats, and apply the gate."""

import functools
import os
import uuid
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import click

import mutkern
from mutkern.cli import option
from mutkern.errors import IncompleteError, MutkernError
from mutkern.files import Json, cannot_write
from mutkern.report import output, screen
from mutkern.report.formats import github, markdown
from mutkern.report.gate import Gate, GateResult, by_family
from mutkern.report.reading import read_baseline, read_report
from mutkern.report.schema import ALL, Comparison, Report
from mutkern.report.timing import timings
from mutkern.words import printable

_GATE_FAILED = 1


@dataclass(frozen=True)
class Outcome:
    """The options that say what to do with a finished report."""

    min_detection: dict[str, float]
    max_false_kills: dict[str, float]
    baseline: Report | None
    allow_new_silences: bool
    formats: tuple[str, ...]
    annotations: str
    verbose: bool

    def deliver(
        self, source: Json | str, out: Path, files_from: Path | None = None, stored: Path | None = None
    ) -> None:
        """Prints and writes a report, given as a dict or a path, and exits with the code of a failure.

        `files_from` is the folder of the audited files. `stored` is the report's folder, if not `out`.
        """
        report = read_report(source)
        wants_cold = any(timing.wants_cold for timing in timings(report))
        is_gated = self.min_detection or self.max_false_kills or self.baseline or wants_cold
        conditions = Gate(self.min_detection, self.max_false_kills, self.baseline, self.allow_new_silences)
        gate = conditions.check(report) if is_gated else None
        self._write_formats(report, out, stored or out)
        files = files_from or Path(report.provenance.folder or "")
        folders = screen.Folders(files, out, Path(source) if isinstance(source, str) else out)
        shown = screen.render(report, folders, self.verbose)
        text = printable("\n".join([shown, *(_gate_lines(gate) if gate else ())]))
        if self.annotations == "github" or (
            self.annotations == "auto" and os.environ.get("GITHUB_ACTIONS") == "true"
        ):
            # Without this, the runner would obey a command in a kernel's source or a checker's message.
            token = uuid.uuid4().hex
            lines = github.workflow_commands(report, gate, _place_in_repository())
            text = "\n".join([f"::stop-commands::{token}", text, f"::{token}::", *lines])
            _add_step_summary(markdown.render(report, gate))
        click.echo(text)
        if not report.complete:
            raise SystemExit(IncompleteError.exit_code)
        if gate and gate.failures:
            raise SystemExit(_GATE_FAILED)

    def _write_formats(self, report: Report | Comparison, out: Path, stored: Path) -> None:
        if isinstance(report, Report):
            output.write(report, out, self.formats)
            if report.search:  # the output names them, and `mutkern report` may have only the JSON
                output.save_patches(report.search, out)
            return
        per_checker = [name for name in self.formats if not output.FORMATS[name].comparison_file]
        output.write(report, out, [name for name in self.formats if name not in per_checker])
        for checker in report.checkers if per_checker else ():
            if not (folder := stored / (name := Path(checker.name).name)).is_dir():
                raise MutkernError(f"{per_checker[0]} needs each checker's own report, and {folder} is gone")
            mutkern.write_report(folder, out / name, per_checker)


def _gate_lines(gate: GateResult) -> list[str]:
    notices = [f"NOTE: {notice.text}." for notice in gate.notices]
    return notices + ([f"GATE FAILED: {failure.text}." for failure in gate.failures] or ["Gate passed."])


def _place_in_repository() -> str:
    workspace = Path(os.environ.get("GITHUB_WORKSPACE", "")).resolve()
    return str(Path.cwd().relative_to(workspace)) if Path.cwd().is_relative_to(workspace) else ""


def _add_step_summary(page: str) -> None:
    if name := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(name).open("a", encoding="utf-8") as file:
                file.write(page + "\n")
        except OSError as error:
            raise cannot_write(Path(name), error) from None


def _thresholds(
    context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]
) -> dict[str, float]:
    """Every threshold must hold, so of two for one family, the stricter one counts."""
    table, stricter = dict[str, float](), max if parameter.name == "min_detection" else min
    for given in texts:
        family, _, percent = given.rpartition("=")
        try:
            family, limit = family or ALL, float(percent.removesuffix("%"))
        except ValueError:
            raise click.BadParameter(
                f"write a percentage such as 90, or precision=50; not {given!r}"
            ) from None
        by_family(parameter.opts[0], {family: limit})
        table[family] = stricter(limit, table.get(family, limit))
    return table


def _baseline(context: click.Context, parameter: click.Parameter, paths: tuple[str, ...]) -> Report | None:
    """Reads the baseline before the audit, so that a bad file fails early, and the audit can replace it."""
    if not paths or context.resilient_parsing:
        return None
    path, *others = dict.fromkeys(paths)
    if others:
        raise click.BadParameter("a gate has only one baseline")
    return read_baseline(path)


def options(function: option.Function) -> option.Function:
    """Adds the gate and format options to a command, which receives them as one argument, `outcome`."""

    @functools.wraps(function)
    def with_outcome(**given: Any) -> Any:
        return function(outcome=Outcome(*(given.pop(field.name) for field in fields(Outcome))), **given)

    threshold = functools.partial(click.option, multiple=True, metavar="[FAMILY=]PCT", callback=_thresholds)
    decorated: option.Function = option.stacked(
        threshold("--min-detection", help="Fail below this detection rate. Repeatable."),
        threshold("--max-false-kills", help="Fail above this false-kill rate. Repeatable."),
        click.option(
            "--baseline",
            type=click.Path(),
            multiple=True,  # or click would drop all but the last
            metavar="REPORT.json",
            callback=_baseline,
            help="Fail on a fault that this report detected and that no longer is, or on a new false kill.",
        ),
        click.option(
            "--allow-new-silences",
            is_flag=True,
            help="Accept `mutkern: skip` comments that the baseline does not have.",
        ),
        click.option(
            "--format",
            "formats",
            multiple=True,
            type=click.Choice(list(output.FORMATS)),
            help="Also write the report in this format. Repeatable.",
        ),
        click.option(
            "--annotations",
            type=click.Choice(["auto", "github", "none"]),
            default="auto",
            help="Print GitHub's annotations, and write its step summary. auto does so in GitHub Actions.",
        ),
        click.option(
            "-v", "--verbose", is_flag=True, help="Print every finding, table and miss, and not one screen."
        ),
    )(with_outcome)
    return decorated
