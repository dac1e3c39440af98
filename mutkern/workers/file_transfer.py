"""Copies folders to a machine that shares no disk with the controller, and translates paths in messages."""

import io
import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from mutkern import cache
from mutkern.errors import MutkernError
from mutkern.files import write_atomically

_MAX_BYTES = 2**28


def pack(folders: Iterable[Path]) -> dict[str, bytes]:
    """Reads the files in the folders, and returns their contents by absolute path.

    Hidden files, virtual environments and mutkern's cache are left out.
    """
    paths, size = set[Path](), 0
    for folder in folders:
        for path in _files_in(folder):
            size += path.stat().st_size * (path not in paths)
            paths.add(path)
            if size > _MAX_BYTES:
                raise MutkernError(
                    f"{folder}: over {_MAX_BYTES // 2**20} MiB would have to be sent to the cluster. "
                    "Move the checker and the corpus into separate, smaller folders"
                )
    try:
        return {str(path): path.read_bytes() for path in sorted(paths)}
    except OSError as error:
        raise MutkernError(f"{error.filename}: {error.strerror}") from None


def _files_in(folder: Path) -> Iterator[Path]:
    for parent, inner, names in os.walk(folder):
        inner[:] = [name for name in inner if _is_wanted(Path(parent, name))]
        yield from (path for name in names if name[0] != "." and (path := Path(parent, name)).is_file())


def _is_wanted(folder: Path) -> bool:
    is_tooling = folder.name.startswith((".", "__pycache__")) or (folder / "pyvenv.cfg").exists()
    return not is_tooling and folder != cache.root()


class RemoteCopy:
    """A node's copy of the controller's files. The controller's /a/b is `root`/a/b on the node."""

    def __init__(self, root: Path, files: dict[str, bytes]) -> None:
        self._root = str(root)
        for path, data in files.items():
            write_atomically(Path(self.local_path(path)), data)

    def local_path(self, path: str) -> str:
        return self._root + path if path.startswith("/") else path

    def receive(self, data: bytes) -> Any:
        """Unpickles a message from the controller, with each Path pointing into the copy."""
        return loads(data, self.local_path)

    def reply(self, value: Any) -> bytes:
        """Pickles a result, with each path of the copy changed back to the controller's path."""
        return dumps(value, self._root)


def dumps(value: Any, root: str = "") -> bytes:
    """Pickles the value with `root` removed from each Path (tagged "p") and each string (tagged "t")."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> str | None:
            if isinstance(item, Path):
                return f"p{str(item).removeprefix(root)}"
            return f"t{item.replace(root, '')}" if root and type(item) is str and root in item else None

    Pickler(data := io.BytesIO()).dump(value)
    return data.getvalue()


def loads(data: bytes, local_path: Callable[[str], str] = str) -> Any:
    """Reverses `dumps`, and passes each Path through `local_path`."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, mark: str) -> Any:
            return Path(local_path(mark[1:])) if mark[0] == "p" else mark[1:]

    return Unpickler(io.BytesIO(data)).load()
