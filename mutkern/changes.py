"""What has changed since a commit, according to git."""

import collections
import difflib
import functools
import os
import re
import subprocess
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from mutkern.errors import MutkernError
from mutkern.files import as_if_read, bundled, is_installed
from mutkern.mutate.mutants import Mutant

_SCRIPTS = (".py", ".sh")
_PROSE_OR_BYTECODE = (".md", ".rst", ".pyc")  # they matter only if a checker is seen to read them
_SKIP_COMMENT = "mutkern:"


class Changes:
    """The changes in the working tree since HEAD branched from `ref`, as a pull request shows them."""

    def __init__(self, ref: str) -> None:
        self.ref = ref
        self._root = Path(self._git("rev-parse", "--show-toplevel").rstrip("\n")).resolve()
        hint = "there is no such commit. A shallow clone may have to fetch it"
        commit = self._git("rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}", otherwise=hint)
        try:
            self.commit = self._git("merge-base", commit.strip(), "HEAD").strip()
        except MutkernError:  # a shallow clone has none. This takes in more changes, and never fewer
            self.commit = commit.strip()
        self._known = self._paths("ls-tree", "-r", "--full-tree", "--name-only", "-z", self.commit)
        self._edited = self._paths("diff", "--name-only", "--no-renames", "--no-relative", "-z", self.commit)
        self._lines = functools.cache(self._changed_lines)

    def first_among(self, files: Iterable[Path]) -> Path | None:
        """Finds the first changed file. One that git does not track counts, unless it is installed."""
        for file in sorted(path.resolve() for path in files):
            is_bundled = not file.is_relative_to(self._root) and any(map(file.is_relative_to, _bundled()))
            is_shipped = is_bundled or is_installed(file)
            if file in self._edited or not (file in self._known or is_shipped or not file.exists()):
                return file
        return None

    def first_unseen(self, used: Iterable[Path], audited: Collection[Path]) -> Path | None:
        """Finds a change that may bear on a run, although the run was not seen to use the file.

        No run uses a deleted file, and what native code or another program reads cannot be seen. So every
        change counts but those to prose, to the `audited` files, and to modules that nothing names.
        """
        others = sorted(p for p in self._edited if p not in audited and p.suffix not in _PROSE_OR_BYTECODE)
        for path in others:
            if path.suffix != ".py" or path.name == "conftest.py" or path.is_symlink() or not path.exists():
                return path
        named = self._named_by([*used, *audited]) if others else set()
        return next((path for path in others if path in named), None)

    def _named_by(self, files: Iterable[Path]) -> set[Path]:
        """Finds the repository's scripts whose names occur in these scripts, directly or indirectly."""
        scripts = collections.defaultdict(list)
        for path in self._known | self._edited:
            if path.suffix in _SCRIPTS:
                scripts[path.parent.name if path.stem in ("__init__", "__main__") else path.stem].append(path)
        found = [path for path in files if path.suffix in _SCRIPTS]
        for path in found:
            text = path.read_text("utf-8", "replace") if path.is_file() and os.access(path, os.R_OK) else ""
            for word in {*re.findall(r"\w+", text), *re.findall(r"[\w-]+", text)}:
                found += scripts.pop(word, [])
        return set(found)

    def edited_in(self, folders: Iterable[Path]) -> list[Path]:
        """Deleted files too."""
        places = [folder.resolve() for folder in folders]
        return [path for path in self._edited if any(map(path.is_relative_to, places))]

    def touching(self, mutants: Sequence[Mutant]) -> list[Mutant]:
        def is_touched(mutant: Mutant) -> bool:
            text = dict(mutant.original.sources)[mutant.file]
            changed = self._lines(mutant.original.folder / mutant.file, text)
            # An edit elsewhere can bring a line under a comment that silences it.
            return bool(changed) if mutant.silenced else not changed.isdisjoint(mutant.lines)

        return list(filter(is_touched, mutants))

    def _changed_lines(self, file: Path, text: str) -> set[int]:
        if (path := self.first_among([file])) is None:
            return set()
        name = os.path.relpath(path, self._root)
        old = self._git("cat-file", "blob", f"{self.commit}:{name}") if path in self._known else ""
        before = as_if_read(old).split("\n")
        after = text.split("\n")
        steps = difflib.SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
        changes = [places for kind, *places in steps if kind != "equal"]
        # Such a comment may apply to a line that has not changed.
        if any(_SKIP_COMMENT in line for i, j, a, b in changes for line in (*before[i:j], *after[a:b])):
            return set(range(1, len(after) + 1))
        # A deletion counts for the lines on both sides of it.
        spans = (range(a + (a < b), b + 1 + (a == b)) for _, _, a, b in changes)
        return {line for span in spans for line in span}

    def _paths(self, *arguments: str) -> set[Path]:
        return {self._root / name for name in self._git(*arguments).split("\0") if name}

    def _git(self, *arguments: str, otherwise: str = "") -> str:
        try:
            result = subprocess.run(["git", *arguments], capture_output=True, stdin=subprocess.DEVNULL)
        except OSError as error:
            raise MutkernError(f"--since needs git: {error.strerror}") from None
        if result.returncode:
            complaint = os.fsdecode(result.stderr).partition("\n")[0].removeprefix("fatal: ")
            raise MutkernError(f"--since {self.ref}: {otherwise or complaint}")
        return os.fsdecode(result.stdout)


def _bundled() -> list[Path]:
    return [bundled(name) for name in ("rules", "oracles", "corpora")]
