"""Keeps absolute paths out of a report, because they often contain a user's name."""

import os
import re
from pathlib import Path

_FOLDERS = re.compile(r"(?<![\w.:/)\]<*])/(?:[\w.+@~-]+/)+")


def without_paths(text: str, *known: Path) -> str:
    """Shortens the absolute paths in a text.

    A path inside a `known` folder, the working folder or the home folder becomes relative to that folder.
    Any other path keeps only its last part.
    """
    if "/" not in text:
        return text
    home = os.environ.get("HOME", "").rstrip("/")
    for folder in (*map(str, known), str(Path.cwd()), home):
        if folder.count("/") > 1 or (folder and folder == home):
            text = re.sub(rf"(?<![\w.]){re.escape(folder)}(?:/|(?![\w.-]))", _remainder, text)
    return _FOLDERS.sub("", text)


def _remainder(match: re.Match[str]) -> str:
    return "" if match[0].endswith("/") else "."


def from_here(path: str | os.PathLike[str]) -> str | None:
    """Returns the path relative to the working folder, or None if it is outside that folder."""
    absolute = Path(path).resolve()
    return str(absolute.relative_to(Path.cwd())) if absolute.is_relative_to(Path.cwd()) else None


def shown(path: str | os.PathLike[str]) -> str:
    """Returns a path as a report may show it: relative to the working folder, or else only its last part."""
    return from_here(path) or ("home" if Path(path).resolve() == Path.home() else Path(path).resolve().name)
