"""Finds the line of a user's file that a line of compiled CUDA came from. It may be in a Python string."""

import difflib
import re
from collections.abc import Mapping
from pathlib import Path

_RENUMBERING = re.compile(r"\s*#\s*line\s+(\d+)")


def find_line(compiled: str, number: int, files: Mapping[Path, str]) -> tuple[Path, int] | None:
    """`number` is the line as the compiler counts it.

    The compiled text may be joined from several strings, have fields filled in, and lack its host code. So
    the two are aligned as in a diff.
    """
    lines = [line.strip() for line in compiled.split("\n")]
    if (index := _index(lines, number)) is None:
        return None
    candidates = []
    for path, text in files.items():
        own = [line.strip().replace("{{", "{").replace("}}", "}") for line in text.split("\n")]
        plain = [line.replace("{{", "{").replace("}}", "}") for line in lines]
        if found := _aligned(plain, index, own):
            candidates.append((*found, path))
    if not candidates:
        return None
    _, line, path = max(candidates, key=lambda candidate: candidate[0])
    return path, line


def _index(lines: list[str], number: int) -> int | None:
    found, current = None, 1
    for index, line in enumerate(lines):
        if renumbering := _RENUMBERING.match(line):
            current = int(renumbering[1])
            continue
        found, current = index if current == number and line else found, current + 1
    return found


def _aligned(compiled: list[str], index: int, own: list[str]) -> tuple[float, int] | None:
    """The number of the line in `own`, after a score that is above 1 for an exact match."""
    matcher = difflib.SequenceMatcher(None, compiled, own, autojunk=False)
    for tag, start, end, own_start, own_end in matcher.get_opcodes():
        if start <= index < end:
            if tag == "equal":
                return 1.0 + sum(map(len, compiled[start:end])), own_start + index - start + 1
            # Strings may be joined in another order than they are written in.
            return _most_alike(compiled[index], own, range(own_start, own_end)) or _moved(
                compiled, index, own
            )
    return None


def _moved(compiled: list[str], index: int, own: list[str]) -> tuple[float, int] | None:
    def neighbours(place: int) -> int:
        around = (
            step
            for step in range(-8, 9)
            if 0 <= index + step < len(compiled) and 0 <= place + step < len(own)
        )
        return sum(compiled[index + step] == own[place + step] for step in around)

    places = sorted(range(len(own)), key=neighbours, reverse=True)
    return _most_alike(compiled[index], own, places)


def _most_alike(line: str, own: list[str], places: range | list[int]) -> tuple[float, int] | None:
    def likeness(place: int) -> float:
        return 1.0 if line in own[place] else difflib.SequenceMatcher(None, line, own[place]).ratio()

    best = max(places, key=likeness, default=None)
    return (likeness(best), best + 1) if best is not None and likeness(best) > 0.7 else None
