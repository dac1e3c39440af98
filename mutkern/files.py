"""Reading users' files, writing ours, and finding the data that ships with the package."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from mutkern.errors import MachineError, MutkernError


def bundled(folder: str) -> Path:
    """`rules`, `corpora` or `oracles`: beside the package in a checkout, inside it in a wheel."""
    package = Path(__file__).resolve().parent
    checkout = (package.parent / "pyproject.toml").is_file() and (package.parent / folder).is_dir()
    return package.parent / folder if checkout else package / "bundled" / folder


def read_text(path: Path) -> str:
    """The text without a byte-order mark and with \\n line ends, so ids do not depend on the editor."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise MutkernError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise MutkernError(f"{path}: not UTF-8 (byte {error.start}); save it as UTF-8") from None


def write_atomically(path: Path, data: bytes) -> None:
    """Readers see the old content or the new, never a part."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as folder:
            partial = Path(folder, path.name)
            partial.write_bytes(data)
            partial.replace(path)
    except OSError as error:
        raise MachineError(f"cannot write {path}: {error.strerror}") from None


def require_writable(folder: Path) -> None:
    """Fails now rather than after the work whose result belongs there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MutkernError(f"cannot create the folder {folder}: {error.strerror}") from None
    if not os.access(folder, os.W_OK):
        raise MutkernError(f"cannot write to the folder {folder}: permission denied")
