"""Copies a project without what earlier builds have left in it."""

import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from mutkern import cache

CPP_SUFFIXES = (".cu", ".cuh", ".c", ".cc", ".cpp", ".cxx", ".h", ".hh", ".hpp", ".inl")
_CACHES = ("__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis", ".tox", ".git")
# A folder with one of these is a build's, an environment's or an audit's. It may name the user's own tree.
_SIGNS = ("CMakeCache.txt", ".ninja_log", "pyvenv.cfg", "conda-meta", "verdicts.jsonl")
_LARGE_BYTES = 2**26  # such a file is data, which is linked to


def files_of(root: Path, left_out: Collection[Path]) -> Iterator[Path]:
    """Yields the project's files, links and folders, each after the folder that holds it."""
    for entry in sorted(root.iterdir()):
        if entry.name in (*_CACHES, *_SIGNS, "CMakeFiles") or entry in left_out:
            continue
        if entry.is_symlink() or entry.is_file():
            yield entry
        elif entry.is_dir() and os.access(entry, os.R_OK) and not any((entry / s).exists() for s in _SIGNS):
            yield entry
            yield from files_of(entry, left_out)


def contents(path: Path) -> str:
    """Tells two versions of an entry of `files_of` apart."""
    if path.is_symlink() and not path.is_file():
        return str(path.readlink())
    status = path.stat()
    if path.is_dir() or status.st_size > _LARGE_BYTES:
        return "" if path.is_dir() else f"{status.st_size} {status.st_mtime_ns}"
    return cache.digest(path.read_bytes().decode("latin-1"))


def copy(path: Path, root: Path, target: Path) -> None:
    """Copies one entry. Sources get a new time, so that make does not trust an old binary."""
    new = target / path.relative_to(root)
    if path.is_symlink():
        aim = path.resolve()
        if aim.is_relative_to(root):
            new.symlink_to(target / aim.relative_to(root))
        elif path.name != "build":  # that one would lead the build out of the copy
            new.symlink_to(aim)
    elif path.is_dir():
        new.mkdir(exist_ok=True)
    elif path.stat().st_size > _LARGE_BYTES:
        new.symlink_to(path)
    else:
        (shutil.copy if path.suffix in CPP_SUFFIXES else shutil.copy2)(path, new)


def copy_repository(root: Path, target: Path) -> None:
    """Gives the copy a repository of its own, which reads the user's objects. Builds ask for a version."""

    def without_objects(folder: str, names: list[str]) -> list[str]:
        if "HEAD" not in names or "objects" not in names:
            return []
        info = target / Path(folder).relative_to(root) / "objects" / "info"
        info.mkdir(parents=True)
        (info / "alternates").write_text(f"{folder}/objects\n")
        return ["objects", "lfs", "worktrees"]

    if (root / ".git").is_dir():
        shutil.copytree(root / ".git", target / ".git", ignore=without_objects, dirs_exist_ok=True)
