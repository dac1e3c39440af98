"""Writes reports to their folder."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from mutkern.errors import MutkernError
from mutkern.files import Json, PathLike, replacing, write_json

REPORT, COMPARISON = "report.json", "comparison.json"
# The module that renders each, and the file for one checker and for several.
FORMATS = {
    "html": ("page", "report.html", "comparison.html"),
    "markdown": ("markdown", "report.md", "comparison.md"),
    "junit": ("junit", "junit.xml", None),
    "csv": ("spreadsheet", "mutants.csv", None),
    "mutation-testing": ("mutation_testing", "mutation-testing.json", None),
    "badge": ("badge", "badge.svg", None),
}


def save(report: Json, out: PathLike | None, parts: Mapping[str, Json] | None = None) -> None:
    """As JSON and as a page. A comparison has its checkers' reports as `parts`."""
    if out is None:
        return
    for name, part in (parts or {}).items():
        save(part, Path(out, name))
    write_json(Path(out, COMPARISON if parts else REPORT), report)
    write(report, Path(out), ["html"])


def write(report: Json, out: Path, formats: Sequence[str]) -> list[Path]:
    files = {}
    for name in formats:
        if name not in FORMATS:
            raise MutkernError(f"there is no format {name!r}; there are: {', '.join(FORMATS)}")
        module, single, several = FORMATS[name]
        if (file := several if "checkers" in report else single) is None:
            raise MutkernError(
                f"the format {name} is for one checker. Each has its report in a folder of its own"
            )
        files[out / file] = importlib.import_module(f"mutkern.report.formats.{module}").render(report)
    for path, text in files.items():
        with replacing(path) as stream:
            pieces = [text] if isinstance(text, str) else text
            stream.writelines(piece.encode(errors="replace") for piece in pieces)
    return list(files)
