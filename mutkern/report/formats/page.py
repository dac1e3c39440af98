"""One HTML file that needs nothing else. The templates escape all text, and the script sets only text."""

import base64
import collections
import functools
import hashlib
import re
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

import jinja2
from markupsafe import Markup, escape

from mutkern.files import read_text
from mutkern.model import Status
from mutkern.report import advice, comparison, gaps, patch_summary, scores, summary, text, timing, variations
from mutkern.report.formats import charts, page_data, tolerance_chart
from mutkern.report.schema import Comparison, Counts, Report
from mutkern.report.tolerance import parts
from mutkern.words import count, printable, rate

_TEMPLATES = Path(__file__).with_name("templates")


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
    environment.globals.update(rate=rate, count=count, gaps=gaps, page_data=page_data, address=_address)
    environment.globals.update(tolerance_chart=tolerance_chart.chart, tolerance_parts=parts, encoded=_encoded)
    environment.globals.update(patch_summary=patch_summary, variations=variations)
    environment.filters["prose"] = _prose
    return environment.get_template(name)


def _prose(words: str) -> Markup:
    """Escapes text, makes code of what is between backticks, and keeps a number like 2.1e-06 on one line."""
    html = re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(printable(words))))
    return Markup(re.sub(r"\d(?:\.\d+)?e-\d+", r'<span class="whole">\g<0></span>', html))


def _address(view: str, **params: object) -> str:
    """Returns the link to a state of the list or of the source. common.js reads it."""
    given = {name: value for name, value in params.items() if value}
    return f"#{view}?{urllib.parse.urlencode(given, errors='replace')}"


def _encoded(diff: str, encoding: str) -> str:
    """A patch applies only with its exact bytes, which HTML's text would not keep."""
    return base64.b64encode(diff.encode(encoding, errors="replace")).decode()


def render(report: Report | Comparison) -> Iterator[str]:
    """Yields the page in pieces. A whole copy of a large page would be the peak of an audit's memory use."""
    scripts = ["common.js", "mutant.js", "list.js", *["source.js"] * isinstance(report, Report)]
    script = "\n".join(read_text(_TEMPLATES / name) for name in scripts)
    shared = {
        "report": report,
        "style": Markup(read_text(_TEMPLATES / "style.css")),
        "script": Markup(script),
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "data": (Markup(piece.replace("<", "\\u003c")) for piece in page_data.pieces(report)),
    }
    if timing.timings(report):
        return template("timers.html").generate(shared, timing=timing)
    if isinstance(report, Comparison):
        ranked = sorted(report.checkers, key=lambda checker: -scores.overall(checker).detected)
        return template("comparison.html").generate(shared, comparison=comparison, ranked=ranked)
    return template("report.html").generate(
        shared, weakest=_weakest_families(report), worst_line=_worst_line(report)
    )


def _weakest_families(report: Report) -> list[tuple[str, Counts]]:
    """Returns the three families with the lowest detection rates, among those that have survivors."""
    weak = {name: c for name, c in report.families.items() if c.detected < c.possible_faults}
    return sorted(weak.items(), key=lambda item: item[1].detected / item[1].possible_faults)[:3]


def _worst_line(report: Report) -> tuple[str, int, int] | None:
    """Returns the file and line that has the most misses, and their number, unless no line has several."""
    missed = (m for m in report.mutants if m.status is Status.MISSED)
    misses = collections.Counter((mutant.file, mutant.line) for mutant in missed)
    for cheat in (mutant for mutant in report.mutants if mutant.family == "cheat"):
        del misses[
            cheat.file, cheat.line
        ]  # a cheat wraps a whole function, and says nothing of its first line
    return next(((file, line, number) for (file, line), number in misses.most_common(1) if number > 1), None)
