"""Reads the user's files, writes files atomically, and finds the data that ships with the package."""

import codecs
import contextlib
import functools
import hashlib
import io
import json
import os
import sysconfig
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from mutkern.errors import Halted, MachineError, MutkernError, is_disk_full

PathLike = str | os.PathLike[str]
Json = dict[str, Any]
MOST_TEXT_BYTES = 2**27


def as_list(values: PathLike | Iterable[PathLike]) -> list[str]:
    return [os.fspath(value) for value in ([values] if isinstance(values, str | os.PathLike) else values)]


def bundled(folder: str) -> Path:
    """Finds `rules`, `corpora` or `oracles`. A clone has them beside the package, and a wheel inside it."""
    package = Path(__file__).resolve().parent
    checkout = (package.parent / "pyproject.toml").is_file() and (package.parent / folder).is_dir()
    return package.parent / folder if checkout else package / "bundled" / folder


def bundled_corpora() -> list[str]:
    return sorted(path.name for path in bundled("corpora").iterdir() if path.is_dir())


def bundled_checkers() -> dict[str, Path]:
    folders = (bundled("oracles"), Path(__file__).parent / "imported" / "checkers")
    return {file.stem: file for folder in folders for file in sorted(folder.glob("[!_]*.py"))}


def read_text(path: Path, most_bytes: int = MOST_TEXT_BYTES) -> str:
    """Reads a UTF-8 file with \\n line ends and no byte-order mark, so ids do not depend on the editor."""
    try:
        if (size := path.stat().st_size) > most_bytes:
            raise MutkernError(f"{path}: the file has {size:,} bytes, and the limit is {most_bytes:,}")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise MutkernError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise MutkernError(f"{path}: not UTF-8 (byte {error.start}); save it as UTF-8") from None


def as_if_read(text: str) -> str:
    """Gives text that came from no file the line ends and the start that `read_text` would."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def file_digest(path: Path) -> str:
    """Returns a hash of a file that ignores its kind of line ends, or "" if the file cannot be read."""
    try:
        if path.stat().st_size > MOST_TEXT_BYTES:  # a checker's data, which may not fit in memory
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        data = path.read_bytes()
    except OSError:
        return ""
    return hashlib.sha256(data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")).hexdigest()


def is_installed(path: Path) -> bool:
    """Tells whether a file belongs to Python, an installed package or mutkern, and not to the user."""
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts) or str(path).startswith(_homes())


@functools.cache
def _homes() -> tuple[str, ...]:
    folders = [Path(sysconfig.get_path("stdlib")), Path(__file__).parent]
    return tuple(f"{place}/" for folder in folders for place in (folder, folder.resolve()))


def write_atomically(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def write_json(path: Path, data: Json, convert: Callable[[Any], Json] | None = None) -> None:
    """`convert` is applied to each value that is not yet JSON, when its turn comes."""
    with replacing(path) as file, io.TextIOWrapper(file, "ascii") as text:
        json.dump(data, text, indent=1, allow_nan=False, default=convert)
        text.write("\n")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Opens a temporary file that replaces `path` at the end, so no reader sees a partly written file."""
    partial = path.with_name(f".partial-{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        if isinstance(error, OSError):
            raise cannot_write(path, error) from None
        raise


def cannot_write(path: Path, error: OSError) -> MutkernError:
    return (Halted if is_disk_full(error) else MachineError)(f"cannot write {path}: {error.strerror}")


def require_writable(folder: Path) -> None:
    """Creates a folder and checks that it is writable, so that a run fails before its work and not after."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        kind = Halted if is_disk_full(error) else MutkernError
        raise kind(f"cannot create the folder {folder}: {error.strerror}") from None
    if not os.access(folder, os.W_OK):
        raise MutkernError(f"cannot write to the folder {folder}: permission denied")
