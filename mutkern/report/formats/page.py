"""One HTML file that needs nothing else. The templates escape all text, and the script sets only text."""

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

from mutkern.files import read_text
from mutkern.model import Status
from mutkern.report import advice, comparison, scores, summary, text
from mutkern.report.formats import charts
from mutkern.report.gaps import describe_gaps
from mutkern.report.schema import Comparison, Counts, Entry, Report
from mutkern.words import count, printable, rate

_TEMPLATES = Path(__file__).with_name("templates")
_SCRIPT_FIELDS = "id problem file line family status diff reason cause symptom severity test"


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
    environment.globals.update(text=text, summary=summary, advice=advice, scores=scores, charts=charts)
    environment.globals.update(rate=rate, count=count, describe_gaps=describe_gaps)
    environment.filters["prose"] = _prose
    return environment.get_template(name)


def _prose(words: str) -> Markup:
    """Escapes text, and stops a browser from breaking a line inside a number such as 2.1e-06."""
    html = str(escape(printable(words)))
    return Markup(re.sub(r"\d(?:\.\d+)?e-\d+", r'<span class="whole">\g<0></span>', html))


def render(report: Report | Comparison) -> Iterator[str]:
    """Yields the page in pieces. A whole copy of a large page would be the peak of an audit's memory use."""
    style, script = (read_text(_TEMPLATES / name) for name in ("style.css", "script.js"))
    if isinstance(report, Comparison):
        ranked = sorted(report.checkers, key=lambda checker: -scores.overall(checker).detected)
        page = template("comparison.html")
        return page.generate(report=report, style=Markup(style), comparison=comparison, ranked=ranked)
    return template("report.html").generate(
        report=report,
        style=Markup(style),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=(Markup(piece.replace("<", "\\u003c")) for piece in _data(report)),
        weakest=_weakest_families(report),
        worst_line=_worst_line(report),
    )


def _data(report: Report) -> Iterator[str]:
    """Yields the JSON object that the script reads. A witness that faults share is stored once."""
    fields, witnesses = _SCRIPT_FIELDS.split(), dict[str, int]()
    findings = {id: index for index, finding in enumerate(report.findings) for id in finding.mutants}

    def row(entry: Entry) -> list[Any]:
        witness = entry.witness and witnesses.setdefault(text.recipe_lines(entry.witness), len(witnesses))
        return [*entry.values(fields), text.change(entry), witness, findings.get(entry.id)]

    yield '{"rows":['
    for index, entry in enumerate(report.entries):
        yield ("," if index else "") + _compact(row(entry))
    rest = {
        "columns": [*fields, "change", "witness", "finding"],
        "witnesses": list(witnesses),
        "sources": list(report.sources.items()),
        "wrong": [Status.MISSED, *[Status.UNDECIDED] * report.counts_undecided, Status.FALSE_KILL],
        # The witness of a library's mutant belongs to a mutant of the corpus, which has another id.
        "corpus": None if report.settings.mutate else report.provenance.folder or report.settings.corpus,
    }
    yield "]," + _compact(rest).removeprefix("{")


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _weakest_families(report: Report) -> list[tuple[str, Counts]]:
    """Returns the three families with the lowest detection rates, among those that have survivors."""
    weak = {name: c for name, c in report.families.items() if c.detected < c.possible_faults}
    return sorted(weak.items(), key=lambda item: item[1].detected / item[1].possible_faults)[:3]


def _worst_line(report: Report) -> tuple[str, int, int] | None:
    """Returns the file and line that has the most misses, and their number, unless no line has several."""
    missed = (m for m in report.mutants if m.status is Status.MISSED and m.family != "cheat")
    misses = collections.Counter((mutant.file, mutant.line) for mutant in missed)
    return next(((file, line, number) for (file, line), number in misses.most_common(1) if number > 1), None)
