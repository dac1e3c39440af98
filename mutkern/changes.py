"""What has changed since a commit, according to git."""

import difflib
import functools
import os
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path

from mutkern.errors import MutkernError
from mutkern.files import bundled, is_installed
from mutkern.mutate.mutants import Mutant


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

    @property
    def edited_settings(self) -> list[Path]:
        """The edited files of settings. They may name another checker, or fewer tests."""
        return [p for p in self._edited if p.name == "pyproject.toml" and Path.cwd().is_relative_to(p.parent)]

    def edited_in(self, folders: Iterable[Path]) -> list[Path]:
        """Deleted files too."""
        places = [folder.resolve() for folder in folders]
        return [path for path in self._edited if any(map(path.is_relative_to, places))]

    def touching(self, mutants: Sequence[Mutant]) -> list[Mutant]:
        def is_touched(mutant: Mutant) -> bool:
            text = dict(mutant.original.sources)[mutant.file]
            changed = self._lines(mutant.original.folder / mutant.file, text)
            return not changed.isdisjoint(mutant.lines)

        return list(filter(is_touched, mutants))

    def _changed_lines(self, file: Path, text: str) -> set[int]:
        if (path := self.first_among([file])) is None:
            return set()
        name = os.path.relpath(path, self._root)
        old = self._git("cat-file", "blob", f"{self.commit}:{name}") if path in self._known else ""
        before = old.removeprefix("\ufeff").replace("\r\n", "\n").split("\n")
        changes = difflib.SequenceMatcher(None, before, text.split("\n"), autojunk=False).get_opcodes()
        # A deletion counts for the lines on both sides of it.
        spans = (range(a + (a < b), b + 1 + (a == b)) for kind, _, _, a, b in changes if kind != "equal")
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
