"""What `audit`, `merge` and `report` do with a report: print it, write other formats, and apply the gate."""

from __future__ import annotations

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
from mutkern.report import gate, output, text
from mutkern.report.comparison import comparison_summary
from mutkern.report.formats import github, markdown
from mutkern.report.library import library_summary
from mutkern.words import printable

_GATE_FAILED = 1


@dataclass(frozen=True)
class Outcome:
    min_detection: dict[str, float]
    max_false_kills: dict[str, float]
    baseline: Json | None
    formats: tuple[str, ...]
    annotations: str

    def deliver(
        self, report: Json, out: Path, files_from: Path | None = None, stored: Path | None = None
    ) -> None:
        """`stored` is the report's own folder, if that is not `out`."""
        is_on_github = self.annotations == "github" or (
            self.annotations == "auto" and os.environ.get("GITHUB_ACTIONS") == "true"
        )
        limits = {"min_detection": self.min_detection, "max_false_kills": self.max_false_kills}
        is_gated = any(limits.values()) or self.baseline is not None
        verdict = mutkern.check_gate(report, baseline=self.baseline, **limits) if is_gated else None
        self._write_formats(report, out, stored or out)
        summary = printable("\n".join([_summary(report, out, files_from), *_verdict_lines(verdict)]))
        if is_on_github:  # the runner would obey a command in a kernel's source or a checker's message
            token = uuid.uuid4().hex
            lines = github.workflow_commands(report, verdict, _place_in_repository())
            summary = "\n".join([f"::stop-commands::{token}", summary, f"::{token}::", *lines])
            _add_step_summary(markdown.render(report, verdict))
        click.echo(summary)
        if not report["complete"]:
            raise SystemExit(IncompleteError.exit_code)
        if verdict is not None and not verdict["passed"]:
            raise SystemExit(_GATE_FAILED)

    def _write_formats(self, report: Json, out: Path, stored: Path) -> None:
        if "checkers" not in report:
            output.write(report, out, self.formats)
            return
        output.write(report, out, [name for name in self.formats if output.FORMATS[name][2]])
        if own := [name for name in self.formats if not output.FORMATS[name][2]]:
            for name in (Path(checker["name"]).name for checker in report["checkers"]):
                if not (stored / name).is_dir():
                    raise MutkernError(
                        f"{own[0]} needs each checker's own report, and {stored / name} is gone"
                    )
                mutkern.write_report(stored / name, out / name, own)


def _summary(report: Json, out: Path, files_from: Path | None) -> str:
    if "checkers" in report:
        return f"{comparison_summary(report)}\n\nReport: {out / 'comparison.html'}"
    folder = files_from or Path((report["provenance"] or {}).get("folder") or "")
    body = (library_summary if "tests" in report else text.audit_summary)(report, folder)
    return f"{body}\n\n{text.headline(report)} Report: {out / 'report.html'}"


def _verdict_lines(verdict: Json | None) -> list[str]:
    if verdict is None:
        return []
    lines = [f"NOTE: {notice['text']}." for notice in verdict["notices"]]
    return lines + (
        [f"GATE FAILED: {failure['text']}." for failure in verdict["failures"]] or ["Gate passed."]
    )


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
    table = {}
    for given in texts:
        family, _, percent = given.rpartition("=")
        try:
            table[family or gate.ALL] = float(percent.removesuffix("%"))
        except ValueError:
            raise click.BadParameter(
                f"write a percentage such as 90, or precision=50; not {given!r}"
            ) from None
    return gate.by_family(parameter.opts[0], table)


def _baseline(context: click.Context, parameter: click.Parameter, path: str | None) -> Json | None:
    """It is read now: that fails early, and the audit may be about to replace the file."""
    if path is None or context.resilient_parsing:
        return None
    from mutkern.report.reading import read_report

    if "checkers" in (report := read_report(path)):
        raise MutkernError(f"{path}: a baseline is one checker's report.json, and this is a comparison")
    return report


def options(function: option.Function) -> option.Function:
    """The function gets one argument, `outcome`, for all of these."""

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
            metavar="REPORT.json",
            callback=_baseline,
            help="Fail on a fault that this report detected and that no longer is, or on a new false kill.",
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
    )(with_outcome)
    return decorated
