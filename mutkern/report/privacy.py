"""Keeps this machine's paths, and so its users' names, out of a report."""

from __future__ import annotations

import os
import re
from pathlib import Path

_FOLDERS = re.compile(r"(?<![\w.:/)\]<*])/(?:[\w.+@~-]+/)+")


def without_paths(text: str, *known: Path) -> str:
    """Files in the `known` folders are named from there, and others by their last part."""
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
    """None if it lies outside the working folder."""
    absolute = Path(path).resolve()
    return str(absolute.relative_to(Path.cwd())) if absolute.is_relative_to(Path.cwd()) else None


def shown(path: str | os.PathLike[str]) -> str:
    return from_here(path) or ("home" if Path(path).resolve() == Path.home() else Path(path).resolve().name)
