"""Keeps verdicts on disk as they arrive, so that a broken run can go on where it stopped."""

from __future__ import annotations

import contextlib
import fcntl
import json
import logging
import os
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from mutkern.errors import IncompleteError, MutkernError
from mutkern.files import cannot_write, file_digest

FILE = "verdicts.jsonl"
FORMAT = 2
CODE = "mutkern's code"  # in the identity. Format 1 has only the version number
# In the identity too. Rules have been added since format 1, whose keys are ids, which name their own edits.
RULES = "a rule"
_HEAD, _USES = "head", "uses "


class ResumeLog:
    """The file verdicts.jsonl in an audit's folder. Without a folder, nothing is kept."""

    def __init__(self, folder: Path | None = None, remembers: bool = False) -> None:
        """If it `remembers`, a trial that is asked for again in this run is not repeated either."""
        self._remembers = remembers
        self._path = folder and folder.resolve() / FILE
        self._earlier: dict[str, Any] = {}
        self._files: dict[Path, str] = {}
        self._uses: set[tuple[Path, str | None]] = set()
        self._head: dict[str, Any] = {}
        self._is_begun = self._is_old = False
        # Of an earlier run that this one builds on: its verdicts, and the files that were part of a checker.
        self._reusable: dict[str, Any] = {}
        self._known_uses: set[tuple[Path, str | None]] = set()

    @contextlib.contextmanager
    def open(
        self, identity: Mapping[str, Any], resume: bool, may_change: Collection[str] | None = None
    ) -> Iterator[ResumeLog]:
        """Locks the folder. `identity` is all that verdicts depend on. Its keys fit "X has changed".

        With `may_change`, an earlier run's verdicts are reused if its identity differs only in those keys.
        """
        self._head = json.loads(json.dumps({**identity, "format": FORMAT}))
        with self._locked():
            if self._path and self._path.exists():
                if may_change is not None:
                    self._build_on(self._path, may_change)
                elif resume:
                    self._read(self._path)
            yield self
        # Workers import these files again for each run.
        if edited := self._changed([path for path in self._files if path.suffix == ".py"]):
            raise IncompleteError(f"{edited} was edited during the audit, so its verdicts cannot be added up")

    def get(self, key: str, may_reuse: bool = True) -> Any:
        """Unless it `may_reuse` an earlier run's verdicts, it has only those of this run, resumed or not."""
        return self._earlier.get(key, self._reusable.get(key) if may_reuse else None)

    def migrate(self, old_key: str, key: str) -> Any:
        """Converts a variant's run from format 1, and logs it under its new key."""
        if not self._is_old or old_key not in self._earlier:
            return None
        verdict, error, exposed, cause, *_ = self._earlier[old_key]
        verdict |= {"is_called": True, "tests_run": 1}
        cause = cause and cause | {"cause": cause["name"]}
        self.put(key, run := {"verdict": verdict, "error": error, "exposed": exposed, "cause": cause})
        return run

    def put(self, key: str, value: Any) -> None:
        if self._remembers:
            self._earlier[key] = value
        self._append(_line(key, value))

    def _append(self, lines: str) -> None:
        if self._path is None:
            return
        try:
            if not self._is_begun and self._path.exists():  # in case --resume was forgotten
                self._path.replace(self._path.with_name(f"{FILE}.old"))
            with self._path.open("a", encoding="ascii") as file:
                file.write(("" if self._is_begun else _line(_HEAD, self._head)) + lines)
        except OSError as error:
            raise cannot_write(self._path, error) from None
        self._is_begun = True

    def depend_on(self, files: Iterable[Path], user: str | None = None) -> None:
        """Notes files before a verdict that used them is logged. They are part of the checker `user`."""
        for path in files:
            if (path, user) not in self._uses:
                if self._reusable and user is not None and (path, user) not in self._known_uses:
                    self._start_again(path)
                self._uses.add((path, user))
                self._files[path] = self._files.get(path) or file_digest(path)
                if self._path is not None:
                    name = os.path.relpath(path, self._path.parent)
                    self.put(f"{_USES}{user} {name}", [name, user, self._files[path]])

    def files_of(self, user: str) -> dict[Path, str]:
        """The files that are part of one checker, with their digests."""
        return {path: self._files[path] for path, owner in self._uses if owner == user}

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._path is not None:
                stack.callback(os.close, folder := os.open(self._path.parent, os.O_RDONLY))
                try:
                    fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise MutkernError(f"{self._path.parent}: another audit is writing there") from None
                except OSError:
                    pass  # this file system has no locks
            yield

    def _build_on(self, path: Path, may_change: Collection[str]) -> None:
        """Copies the verdicts to a new file under this run's head, so that an interruption loses none."""
        entries = _entries(path)
        head = found if isinstance(found := entries.pop(_HEAD, None), dict) else {}
        uses = [entries.pop(key) for key in list(entries) if key.startswith(_USES)]
        files = {(Path(os.path.normpath(path.parent / name)), user): digest for name, user, digest in uses}
        changed = [name for name in self._differences(head) if name not in may_change]
        changed += [str(file) for (file, _), digest in files.items() if file_digest(file) != digest]
        if changed:
            _say_changed(changed[0])
            return
        self._reusable, self._known_uses = entries, set(files)
        self._append("".join(_line(key, value) for key, value in entries.items()))
        for file, user in files:
            self.depend_on([file], user)

    def _start_again(self, new_file: Path) -> None:
        """The checker now uses a file that it did not before, so the copied verdicts no longer hold."""
        _say_changed(new_file)
        assert self._path is not None
        own = {key: value for key, value in _entries(self._path).items() if key.startswith(_USES)}
        self._reusable, self._is_begun = {}, False
        self._append("".join(_line(key, value) for key, value in own.items()))

    def _differences(self, head: Mapping[str, Any]) -> list[str]:
        return [name for name in (*self._head, *head) if head.get(name) != self._head.get(name)]

    def _read(self, path: Path) -> None:
        self._earlier = _entries(path)
        if not self._earlier:
            return
        again = "Run it without --resume to start again"
        if not isinstance(head := self._earlier.get(_HEAD), dict):
            raise MutkernError(f"cannot resume: the first line of {path} is damaged. {again}")
        if head.get("format") == 1:  # its verdicts are copied to a new file as they are used
            head = head | {key: self._head[key] for key in ("format", CODE, RULES)}
            self._is_old = True
            if head != self._head:  # those of a library, which had another judge
                logging.getLogger("mutkern").warning(f"{path} has an older format. The audit starts again.")
                self._earlier = {}
                return
        for name, user, digest in (value for key, value in self._earlier.items() if key.startswith(_USES)):
            self._files[used := Path(os.path.normpath(path.parent / name))] = digest
            if not self._is_old:
                self._uses.add((used, user))
        if changed := next(iter(self._differences(head)), None) or self._changed(self._files):
            raise MutkernError(f"cannot resume: {changed} has changed since that run. {again}")
        self._is_begun = not self._is_old

    def _changed(self, files: Iterable[Path]) -> Path | None:
        return next((path for path in files if file_digest(path) != self._files[path]), None)


def _say_changed(what: object) -> None:
    logging.getLogger("mutkern").warning(f"No verdict is reused: {what} has changed since the last run.")


def _entries(path: Path) -> dict[str, Any]:
    entries = {}
    try:
        with path.open("rb+") as file:
            for line in file:
                entries.update(_parse(line))
                if not line.endswith(b"\n"):  # the run ended in the middle of it
                    file.truncate(file.tell() - len(line))
    except OSError as error:
        raise MutkernError(f"cannot resume from {path}: {error.strerror}") from None
    return entries


def _line(key: str, value: Any) -> str:
    entry = json.dumps([key, value])
    return f"[{zlib.crc32(entry.encode())}, {entry}]\n"


def _parse(line: bytes) -> dict[str, Any]:
    """Reads one line. A damaged line gives nothing, so its trial runs again."""
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        _, (key, value) = json.loads(line)
        if isinstance(key, str) and _line(key, value).encode() == line:
            return {key: value}
    return {}
