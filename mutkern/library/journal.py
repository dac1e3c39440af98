"""What a trial saw, written line by line: its process may be another program's, may fork, and may die."""

from __future__ import annotations

import collections
import functools
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

IMPORT = ""  # the scope of what happens outside any test or fixture


class Journal:
    def __init__(self, path: Path) -> None:
        self.scope = IMPORT
        self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._written: set[str] = set()

    def note(self, kind: str, value: Any) -> None:
        """The same note twice in one scope counts once."""
        if (line := json.dumps([self.scope, kind, value]) + "\n") not in self._written:
            self._written.add(line)
            os.write(self._descriptor, line.encode())


class Notes:
    """A journal, read back."""

    def __init__(self, *paths: Path) -> None:
        self._notes: dict[str, dict[str, list[Any]]] = collections.defaultdict(dict)
        for path in paths:
            for line in path.read_text().splitlines(keepends=True) if path.exists() else ():
                if line.endswith("\n"):
                    scope, kind, value = json.loads(line)
                    self._notes[kind].setdefault(scope, []).append(value)

    @classmethod
    def joined(cls, parts: Iterable[Notes]) -> Notes:
        whole = cls()
        for part in parts:
            for kind, by_scope in part._notes.items():
                for scope, values in by_scope.items():
                    whole._notes[kind].setdefault(scope, []).extend(values)
        return whole

    @classmethod
    def from_json(cls, data: dict[str, dict[str, list[Any]]]) -> Notes:
        notes = cls()
        notes._notes.update(data)
        return notes

    def to_json(self) -> dict[str, dict[str, list[Any]]]:
        return self._notes

    @functools.cached_property
    def scopes(self) -> list[str]:
        return sorted({scope for by_scope in self._notes.values() for scope in by_scope})

    def by_scope(self, kind: str) -> dict[str, list[Any]]:
        return self._notes[kind]

    def all(self, kind: str) -> list[Any]:
        return [value for values in self._notes[kind].values() for value in values]
