"""CSV, with a row for each variant."""

import csv
import io

from mutkern.report import text
from mutkern.report.schema import Report
from mutkern.words import printable

_COLUMNS = "id problem file line language family rule benign status how cause symptom severity error reason"


def render(report: Report) -> str:
    columns = _COLUMNS.split()
    writer = csv.writer(output := io.StringIO())
    writer.writerow([*columns, "change"])
    for entry in report.entries:
        writer.writerow(map(_cell, [*entry.values(columns), text.change(entry)]))
    return output.getvalue()


def _cell(value: object) -> object:
    """Quotes text that starts like a formula, because a spreadsheet would run it."""
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)
