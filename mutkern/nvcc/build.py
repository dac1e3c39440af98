"""Runs a project's own build once, in a copy, with nvcc and the linker wrapped."""

import json
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from mutkern import cache
from mutkern.compile import versions
from mutkern.errors import MachineError, MutkernError
from mutkern.files import cannot_write, write_atomically
from mutkern.nvcc import project_copy
from mutkern.nvcc.wrapper import TAG

# Where the projects that build themselves as they are imported keep their binaries.
JIT_CACHES = ("TORCH_EXTENSIONS_DIR", "TVM_FFI_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE", "DG_JIT_CACHE_DIR")
_BUILD_VARIABLE = re.compile(
    r"CUDA(?!_VISIBLE|_DEVICE)|NVCC|FLAGS|CMAKE|TORCH|PATH$|^CC$|^CXX$|BUILD$|ARCH|GPU"
)
_HOME = Path(__file__).parent
_SHOWN_LINES = 15


@dataclass(frozen=True)
class Toolchain:
    """What a build must know of the device."""

    architecture: int
    is_simulated: bool
    wrapped: str  # a regular expression for the functions whose calls mutkern gets


@dataclass(frozen=True)
class Build:
    """A built copy of a project, with the record of how each source was compiled."""

    root: Path  # the user's own tree
    folder: Path
    is_built_by_checker: bool = False
    launch_mutants: Mapping[str, int] = field(default_factory=dict, compare=False)  # as in launch_code.py

    @property
    def copy(self) -> Path:
        return self.folder / "copy" / self.root.name

    @property
    def packages(self) -> Path:
        """Where the build installs Python packages."""
        return Path(sysconfig.get_path("platlib", "venv", {"platbase": str(self.folder / "venv")}))

    def in_copy(self, path: Path) -> Path:
        """The copy of a file, or the file itself if it has none."""
        if path.is_relative_to(self.root) and (copied := self.copy / path.relative_to(self.root)).exists():
            return copied
        return path

    def in_root(self, path: Path) -> Path:
        return self.root / path.relative_to(self.copy) if path.is_relative_to(self.copy) else path

    def redirected(self, text: str) -> str:
        """Makes the absolute paths in a command, or in a list of paths, point into the copy."""
        path = rf"(?<![\w./-]){re.escape(str(self.root))}(?![\w.-])(/[^/:\s\"']*)?"

        def redirect(match: re.Match[str]) -> str:
            top = Path(match[0])  # an environment or the cache may lie in the project, and is not copied
            is_left_out = (top / "pyvenv.cfg").exists() or (match[1] and self.folder.is_relative_to(top))
            return match[0] if is_left_out else f"{self.copy}{match[1] or ''}"

        return re.sub(path, redirect, text)

    def environment(self, given: Mapping[str, str], variant: str = "") -> dict[str, str]:
        """The variables to add to `given`, for the build and for the tests.

        A JIT keeps a binary by its name, so a `variant` that it compiles itself gets caches of its own.
        """

        def before(name: str, first: object) -> dict[str, str]:
            return {name: os.pathsep.join(filter(None, (str(first), self.redirected(given.get(name, "")))))}

        return {
            **before("LD_LIBRARY_PATH", self.folder / "lib"),
            **before("LD_PRELOAD", "libmutkern_preload.so"),  # a path there could have no spaces
            **before("PATH", self.folder / "venv" / "bin"),
            **before("PYTHONPATH", ""),
            **{
                name: str(self.folder / "jit" / variant / name.partition("_")[0].lower())
                for name in JIT_CACHES
            },
            "VIRTUAL_ENV": str(self.folder / "venv"),
            "PWD": str(self.copy),
            "CCACHE_DISABLE": "1",
            "CUDA_CACHE_PATH": str(cache.place("tools", "driver")),
            "PIP_NO_CACHE_DIR": "1",
            "MUTKERN_PYTHON": sys.executable,
            "MUTKERN_WRAPPER": str(_HOME / "wrapper.py"),
            "MUTKERN_BUILD": str(self.folder / "settings.json"),
        }


def build(
    root: Path,
    command: str | None,
    toolchain: Toolchain,
    edited: Mapping[Path, str],
    mutated: Mapping[Path, str],
    is_read_later: Callable[[Path], bool],
    left_out: Collection[Path] = (),
) -> tuple[Build, list[Path]]:
    """Builds the project, unless the cache has that build. Also returns the project's files.

    The compiler sees the `edited` texts. The `mutated` files may lie outside the project. A file that
    `is_read_later`, such as a test in Python, is copied again without a new build.
    """
    try:
        files = list(project_copy.files_of(root, {cache.root().resolve(), *left_out}))
        tree = [(str(path), project_copy.contents(path)) for path in files if not is_read_later(path)]
    except OSError as error:
        raise MutkernError(f"cannot copy the project: {error.filename}: {error.strerror}") from None
    tools = [path.read_text() for path in (*sorted(_HOME.glob("*.c")), _HOME / "wrapper.py")]
    variables = {name: value for name, value in os.environ.items() if _BUILD_VARIABLE.search(name)}
    outside = (sys.executable, versions(), variables, tools, repr(toolchain))
    texts = [[(str(path), text) for path, text in group.items()] for group in (edited, mutated)]
    key = cache.digest(str(root), command, tree, texts, outside)
    made = Build(root, cache.place("builds", key[:16]).resolve())
    with cache.lock(f"build-{key[:16]}"):
        try:
            if (made.folder / "built").exists():
                _refresh(made, files, is_read_later)
            else:
                _lay_out(made, files, toolchain, edited)
                if command:
                    _run(made, command)
                (made.folder / "built").touch()
        except OSError as error:
            raise cannot_write(made.folder, error) from None
    return made, files


def _refresh(made: Build, files: list[Path], is_read_later: Callable[[Path], bool]) -> None:
    """Another audit may be using the copy, so what has not changed is left alone."""
    listing = made.folder / "files"
    for path in filter(is_read_later, {*files, *map(Path, json.loads(listing.read_text()))}):
        copied = made.copy / path.relative_to(made.root)
        if not path.is_file():
            copied.unlink(missing_ok=True)
        elif not copied.exists() or copied.read_bytes() != path.read_bytes():
            write_atomically(copied, path.read_bytes())
    listing.write_text(json.dumps([*map(str, files)]))
    for lock in made.folder.glob(
        "jit/**/torch/**/lock"
    ):  # torch would wait for an interrupted build for ever
        lock.unlink()


def _lay_out(made: Build, files: list[Path], toolchain: Toolchain, edited: Mapping[Path, str]) -> None:
    shutil.rmtree(made.folder, ignore_errors=True)
    for folder in (made.copy, *(made.folder / name for name in ("units", "images", "lib"))):
        folder.mkdir(parents=True)
    for path in files:
        project_copy.copy(path, made.root, made.copy)
    (made.folder / "files").write_text(json.dumps([*map(str, files)]))
    project_copy.copy_repository(made.root, made.copy)
    _make_environment(made)
    others = {}
    for number, (path, text) in enumerate(edited.items()):
        # nvcc lists the names in `#line` among an object's dependencies, so they must exist.
        home = made.folder / "edited"
        write_atomically(other := home / str(number), text.replace(TAG, f"{home}/{TAG}").encode())
        for name in re.findall(rf"{TAG}\d+", text):
            (home / name).touch()
        others[str(made.in_copy(path))] = str(other)
    settings = vars(toolchain) | {"folder": str(made.folder), "edited": others}
    (made.folder / "settings.json").write_text(json.dumps(settings))
    line = ["cc", "-shared", "-fPIC", "-O1", str(_HOME / "preload.c"), "-ldl", "-o"]
    try:
        subprocess.run(
            [*line, made.folder / "lib" / "libmutkern_preload.so"], check=True, capture_output=True
        )
    except (OSError, subprocess.CalledProcessError) as error:
        raise MachineError(
            f"a project that nvcc builds needs a working C compiler named cc: {error}"
        ) from None


def _make_environment(made: Build) -> None:
    """An environment that sees all of this one's packages, so that `pip install` changes none of them."""
    venv.create(made.folder / "venv", symlinks=True)
    sites = [*site.getsitepackages(), *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)]
    lines = [f"import site; site.addsitedir({folder!r})\n" for folder in sites]
    (made.packages / "outer.pth").write_text("".join(lines))
    for name in ("pip", "pip3", "pytest"):
        script = made.folder / "venv" / "bin" / name
        script.write_text(f'#!/bin/sh\nexec "$VIRTUAL_ENV/bin/python" -m {name.rstrip("3")} "$@"\n')
        script.chmod(0o755)


def _run(made: Build, command: str) -> None:
    log = made.folder / "build.log"
    with log.open("wb") as file:
        code = subprocess.call(
            made.redirected(command),
            shell=True,
            cwd=made.copy,
            env=os.environ | made.environment(os.environ),
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
        )
    if code:
        lines = log.read_text(errors="replace").replace(f"{made.copy}/", "").strip().splitlines()
        errors = (n for n, line in enumerate(lines) if re.search(r"\berror\b.*:|\bfatal\b", line[:400], re.I))
        first = max(0, min(next(errors, len(lines)) - 2, len(lines) - _SHOWN_LINES))
        shown = "".join(f"\n  {line[:400]}" for line in lines[first : first + _SHOWN_LINES])
        where = f"It ran in a copy of the project without earlier builds. Its whole output is in {log}"
        raise MutkernError(f"the build `{command}` failed with exit code {code}:{shown}\n{where}")
