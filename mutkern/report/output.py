"""Writes reports to their folder."""

import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from mutkern.errors import MutkernError
from mutkern.files import Json, PathLike, replacing, write_atomically, write_json
from mutkern.report import earlier, timing
from mutkern.report.earlier import COMPARISON, PATCH, PATCH_HEAD, REPORT, SUSPECTS, TIMERS
from mutkern.report.schema import Comparison, Report, Search, to_json


class Format(NamedTuple):
    """One value of --format."""

    module: str  # in `mutkern.report.formats`. It has a function `render`
    file: str
    comparison_file: str | None = None  # None if the format cannot show several checkers


FORMATS = {
    "html": Format("page", "report.html", "comparison.html"),
    "markdown": Format("markdown", "report.md", "comparison.md"),
    "junit": Format("junit", "junit.xml"),
    "csv": Format("spreadsheet", "mutants.csv"),
    "mutation-testing": Format("mutation_testing", "mutation-testing.json"),
    "badge": Format("badge", "badge.svg"),
}


def save(
    report: Report | Comparison, out: PathLike | None, parts: Mapping[str, Report] | None = None
) -> None:
    """Writes the JSON and the page, unless `out` is None. `parts` are the compared checkers' reports."""
    if out is None:
        return
    earlier.supersede(Path(out))
    for name, part in (parts or {}).items():
        save(part, Path(out, name))
    write_json(
        Path(out, COMPARISON if isinstance(report, Comparison) else REPORT),
        _entries_unconverted(report),
        to_json,
    )
    if isinstance(report, Report) and report.search:
        save_patches(report.search, Path(out))
    if timing.timings(report):
        write_json(Path(out, TIMERS), to_json(timing.collected(report)))
        earlier.discard_old(Path(out, TIMERS))
    earlier.mark_current(Path(out))
    write(report, Path(out), ["html"])


def _entries_unconverted(report: Report | Comparison) -> Json:
    """As plain dicts, all entries at once would be the peak of an audit's memory use."""
    names = ("mutants", "controls") if isinstance(report, Report) else ("variants",)
    empty: Json = {name: [] for name in names}
    return to_json(replace(report, **empty)) | {name: getattr(report, name) for name in names}


def save_patches(search: Search, out: Path) -> None:
    """`git apply` skips the line before the first file, by which mutkern knows its own patches."""
    for name, diff in ((PATCH, search.patch and search.patch.diff), (SUSPECTS, search.reproducers)):
        if diff:
            write_atomically(out / name, PATCH_HEAD + diff.encode(search.encoding, errors="replace"))
            earlier.discard_old(out / name)


def write(report: Report | Comparison, out: Path, formats: Sequence[str]) -> list[Path]:
    """Writes the report in each of these formats, and returns the files."""
    files = {}
    for name in formats:
        if (format := FORMATS.get(name)) is None:
            raise MutkernError(f"there is no format {name!r}; there are: {', '.join(FORMATS)}")
        if (file := format.comparison_file if isinstance(report, Comparison) else format.file) is None:
            raise MutkernError(
                f"the format {name} is for one checker. Each has its report in a folder of its own"
            )
        files[out / file] = importlib.import_module(f"mutkern.report.formats.{format.module}").render(report)
    for path, text in files.items():
        with replacing(path) as stream:
            pieces = [text] if isinstance(text, str) else text
            stream.writelines(piece.encode(errors="replace") for piece in pieces)
        earlier.discard_old(path)
    return list(files)
