"""An SVG badge with the detection rate."""

from mutkern.report import scores, summary
from mutkern.report.formats.page import template
from mutkern.report.schema import Report

_COLOURS = ((0.95, "#1a7f37"), (0.8, "#9a6700"), (0.0, "#cf222e"))
_GREY, _PIXELS_A_LETTER, _PADDING = "#6e7781", 6.3, 12


def render(report: Report) -> str:
    total, settings = scores.overall(report), report.settings
    value, colour = "no faults" if report.complete else "incomplete", _GREY
    silenced = counted.mutants if (counted := scores.silenced(report)) else 0
    if report.complete and total.possible_faults:
        value, share = summary.detection(total), total.detected / (total.possible_faults + silenced)
        colour = next(colour for least, colour in _COLOURS if share >= least)
    value += f", {silenced} silenced" * bool(silenced)
    is_partial = any((settings.family, settings.rule, settings.sample, settings.shard, settings.since))
    notes = ["simulated"] * report.environment.simulated + ["partial"] * is_partial
    label = "faults detected" + f" ({', '.join(notes)})" * bool(notes)
    left, right = (round(len(words) * _PIXELS_A_LETTER) + _PADDING for words in (label, value))
    return template("badge.svg").render(label=label, value=value, colour=colour, left=left, right=right)
