"""One HTML file that needs nothing else. The templates escape all text, and the script sets only text."""

from __future__ import annotations

import base64
import collections
import functools
import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from mutkern.files import Json, read_text
from mutkern.report import advice, comparison, scores, text
from mutkern.report.formats import charts
from mutkern.words import count, printable, rate

_TEMPLATES = Path(__file__).with_name("templates")
_FOR_THE_SCRIPT = (
    "id",
    "problem",
    "file",
    "line",
    "family",
    "status",
    "diff",
    "reason",
    "cause",
    "symptom",
    "severity",
)


@functools.cache
def template(name: str) -> jinja2.Template:
    def finalize(value: object) -> object:
        return printable(value) if type(value) is str else value

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=finalize,
    )
    environment.globals.update(text=text, advice=advice, scores=scores, charts=charts, rate=rate, count=count)
    environment.filters["prose"] = _prose
    return environment.get_template(name)


def _prose(words: str) -> Markup:
    """A browser would break 2.1e-06 after its minus, and it would read as another number."""
    html = str(escape(printable(words)))
    return Markup(re.sub(r"\d(?:\.\d+)?e-\d+", r'<span class="whole">\g<0></span>', html))


def render(report: Json) -> Iterator[str]:
    """In pieces: whole copies of a large page would be the peak of an audit's memory."""
    style, script = (read_text(_TEMPLATES / name) for name in ("style.css", "script.js"))
    if "checkers" in report:
        ranked = sorted(report["checkers"], key=lambda checker: -scores.total(checker)["detected"])
        return template("comparison.html").generate(
            report=report, style=Markup(style), comparison=comparison, ranked=ranked
        )
    return template("report.html").generate(
        report=report,
        style=Markup(style),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=(Markup(piece.replace("<", "\\u003c")) for piece in _data(report)),
        weakest=_weakest_families(report),
        worst_line=_worst_line(report),
    )


def _data(report: Json) -> Iterator[str]:
    """One JSON object. Many faults have the same witness, so each is there once."""
    witnesses: dict[str, int] = {}
    findings = {
        name: index for index, finding in enumerate(report["findings"]) for name in finding["mutants"]
    }

    def row(entry: Json) -> list[Any]:
        witness = entry["witness"] and witnesses.setdefault(
            text.recipe_lines(entry["witness"]), len(witnesses)
        )
        return [*map(entry.get, _FOR_THE_SCRIPT), text.change(entry), witness, findings.get(entry["id"])]

    yield '{"rows":['
    for index, entry in enumerate(scores.entries_of(report)):
        yield ("," if index else "") + _compact(row(entry))
    columns = [*_FOR_THE_SCRIPT, "change", "witness", "finding"]
    sources = list(report["sources"].items())
    wrong = ["missed", *["undecided"] * ("tests" in report), "rejected"]
    about = {
        "wrong": wrong,
        "corpus": (report["provenance"] or {}).get("folder") or report["settings"]["corpus"],
    }
    rest = {"columns": columns, "witnesses": list(witnesses), "sources": sources, **about}
    yield "]," + _compact(rest).removeprefix("{")


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _weakest_families(report: Json) -> list[tuple[str, collections.Counter[str], int]]:
    """With how many faults got through."""
    rows = [
        (n, c, c["faults"] + c["undecided"] - c["detected"])
        for n, c in scores.rows(report).items()
        if n != "all"
    ]
    return sorted((row for row in rows if row[2]), key=lambda row: -row[2] / (row[2] + row[1]["detected"]))[
        :3
    ]


def _worst_line(report: Json) -> tuple[tuple[str, int], int] | None:
    misses = (m for m in report["mutants"] if m["status"] == "missed" and m["family"] != "cheat")
    return next(
        iter(collections.Counter((miss["file"], miss["line"]) for miss in misses).most_common(1)), None
    )
