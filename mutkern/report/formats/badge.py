"""An SVG badge with the detection rate."""

from __future__ import annotations

from mutkern.files import Json
from mutkern.report import scores, text
from mutkern.report.formats.page import template

_COLOURS = ((0.95, "#1a7f37"), (0.8, "#9a6700"), (0.0, "#cf222e"))
_GREY, _PIXELS_A_LETTER, _PADDING = "#6e7781", 6.3, 12


def render(report: Json) -> str:
    own, settings = scores.total(report), report["settings"]
    faults = own["faults"] + own["undecided"]
    value, colour = "no faults" if report["complete"] else "incomplete", _GREY
    if report["complete"] and faults:
        value = text.detection(own)
        colour = next(colour for least, colour in _COLOURS if own["detected"] / faults >= least)
    is_partial = any(settings.get(key) for key in ("family", "rule", "sample", "shard", "since"))
    notes = ["simulated"] * report["environment"]["simulated"] + ["partial"] * is_partial
    label = "faults detected" + f" ({', '.join(notes)})" * bool(notes)
    left, right = (round(len(words) * _PIXELS_A_LETTER) + _PADDING for words in (label, value))
    return template("badge.svg").render(label=label, value=value, colour=colour, left=left, right=right)
