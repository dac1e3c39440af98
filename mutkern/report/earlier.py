"""Keeps the files of an earlier run from passing for the results of a later one in the same folder.

The earlier JSON stays where it is, because it may be the next run's baseline. A marker beside it says that
it is out of date. The other formats are renamed, since the programs that read them know no marker.
"""

import contextlib
import os
import re
from pathlib import Path

import msgspec

from mutkern.errors import IncompleteError
from mutkern.files import cannot_write, write_atomically

REPORT, COMPARISON, MARKER = "report.json", "comparison.json", "out-of-date.txt"
TIMERS = "timers.json"
_MARKER_TEXT = b"The report in this folder is from an earlier run. A later run of mutkern has written none.\n"
PATCH, SUSPECTS, PATCH_HEAD = "tests.patch", "suspects.patch", b"Written by mutkern, for `git apply`.\n\n"
_PAGE, _MARKDOWN = " · mutkern</title>\n".encode(), rb"\A## mutkern: "
# What tells a file that mutkern wrote from one of the user's that has the same name.
_SIGNATURES = {
    **dict.fromkeys(("report.html", "comparison.html"), _PAGE),
    **dict.fromkeys(("report.md", "comparison.md"), _MARKDOWN),
    "junit.xml": rb'\A<\?xml .*\n<testsuites name="mutkern"',
    "mutants.csv": rb"\Aid,problem,file,line,language,family,rule,benign,",
    "mutation-testing.json": rb'\A\{"schemaVersion": .*"framework": \{"name": "mutkern"',
    **dict.fromkeys((PATCH, SUSPECTS), rb"\A" + re.escape(PATCH_HEAD)),
    TIMERS: rb'(?s)\A\{\n "schema": .*"mutkern": .*\n "timers": ',
    "badge.svg": rb'\A<svg .* aria-label="faults detected',
}
_SIGNATURE_BYTES = 2**14


class _Checker(msgspec.Struct):
    name: str


class _Stored(msgspec.Struct):
    """As much of a report or a comparison as is needed to recognise it, and to find its folders."""

    schema: int
    complete: bool
    checkers: list[_Checker] = []


def supersede(folder: Path) -> None:
    """Marks the reports in a folder as out of date, until `mark_current` says that it has a new one.

    A run may end, or be killed, at any point, so the command, the API and the writer each call this first.
    """
    for place in (folder, *_checker_folders(folder)):
        is_marked = os.path.lexists(place / MARKER)  # then a large report need not be parsed again
        if not is_marked and (_stored(place / REPORT) or _stored(place / COMPARISON)):
            write_atomically(place / MARKER, _MARKER_TEXT)
        for name in _SIGNATURES:
            if _is_ours(place / name, name):
                try:
                    (place / name).replace(_old_place(place / name))
                except FileNotFoundError:
                    pass  # another run was quicker
                except OSError as error:
                    raise cannot_write(place / name, error) from None


def mark_current(folder: Path) -> None:
    try:
        (folder / MARKER).unlink(missing_ok=True)
    except OSError as error:
        raise cannot_write(folder / MARKER, error) from None


def discard_old(file: Path) -> None:
    """Removes the earlier version of a file that has now been written again."""
    if _is_ours(old := _old_place(file), file.name):
        with contextlib.suppress(OSError):
            old.unlink()


def require_current(file: Path) -> None:
    if file.name in (REPORT, COMPARISON) and (marker := file.with_name(MARKER)).exists():
        raise IncompleteError(
            f"{file} is from an earlier run: a later one has failed, or has not finished. "
            f"To use it all the same, delete {marker}"
        )


def _checker_folders(folder: Path) -> list[Path]:
    comparison = _stored(folder / COMPARISON)
    names = {checker.name for checker in comparison.checkers} if comparison else set()
    return [path for path in folder.iterdir() if path.name in names] if names else []


def _stored(file: Path) -> _Stored | None:
    try:
        return msgspec.json.decode(file.read_text("utf-8-sig"), type=_Stored) if file.is_file() else None
    except (OSError, ValueError, msgspec.DecodeError, RecursionError):
        return None


def _is_ours(file: Path, name: str) -> bool:
    with contextlib.suppress(OSError):
        if file.is_file():
            with file.open("rb") as stream:
                return bool(re.search(_SIGNATURES[name], stream.read(_SIGNATURE_BYTES)))
    return False


def _old_place(file: Path) -> Path:
    """Adds `.old` to the name, as often as it takes to replace none of the user's files."""
    old = file.with_name(f"{file.name}.old")
    while old.exists() and not _is_ours(old, file.name):
        old = old.with_name(f"{old.name}.old")
    return old
