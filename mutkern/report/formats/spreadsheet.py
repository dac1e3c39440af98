"""CSV, with a row for each variant."""

from __future__ import annotations

import csv
import io

from mutkern.files import Json
from mutkern.report import scores, text
from mutkern.words import printable

_COLUMNS = "id problem file line language family rule benign status how cause symptom severity error reason"


def render(report: Json) -> str:
    columns = _COLUMNS.split()
    writer = csv.writer(output := io.StringIO())
    writer.writerow([*columns, "change"])
    for entry in scores.entries_of(report):
        writer.writerow(map(_cell, [*map(entry.get, columns), text.change(entry)]))
    return output.getvalue()


def _cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)
