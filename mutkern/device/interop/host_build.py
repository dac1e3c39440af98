"""Builds the host code of a C++ extension once, with empty kernels and a hook on each launch.

This module has the cache and the build with nvcc. host_compiler.py has the quicker build without it.
"""

import contextlib
import functools
import os
import re
import shutil
import sysconfig
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from mutkern import cache
from mutkern.compile import versions
from mutkern.device.base import Device
from mutkern.device.interop.runtime_calls import FORWARDED
from mutkern.errors import MachineError
from mutkern.files import read_text, write_atomically
from mutkern.mutate.cuda_parts import host_part
from mutkern.patching import patched

HOOK = read_text(Path(__file__).with_name("hook.cpp")).replace(
    "MUTKERN_FORWARDED_FUNCTIONS", "\n".join(f"MUTKERN_FORWARD({name})" for name in FORWARDED)
)
SOURCE_SUFFIXES = (".cu", ".cpp", ".cc", ".c")
_LAUNCHES = ("__cudaLaunchKernel", "cudaLaunchKernel", "cudaLaunchCooperativeKernel")
LINKER_FLAGS = [
    f"-Wl,--wrap={name}" for name in ("__cudaRegisterFunction", "__cudaGetKernel", *_LAUNCHES, *FORWARDED)
]
PYTHON = sysconfig.get_config_var("SOABI")

# A builder takes a module name, the paths of the sources and a folder. It writes NAME.so to that folder.
Builder = Callable[[str, list[str], Path], object]

_ERROR_LINE = re.compile(r": (fatal )?error\b|\bld(\.\w+)?: cannot|undefined reference|nvcc fatal")
_ERROR_IN_SOURCE = re.compile(r"\S+(:\d+:\d+|\(\d+\)): error\b")
_FAILED = b"failed: "

_results: dict[Path, str | None] = {}  # the error of each build that this process has made or checked
_seconds = 0.0


class BuildError(MachineError):
    """An extension's host code does not compile or link. `cause` is the tool's first error."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return f"the extension's host code does not build: {self.cause[:400]}"


def seconds_spent() -> float:
    """The time that this process has spent building host code, or waiting for another process to do so."""
    return _seconds


@contextlib.contextmanager
def _timed() -> Iterator[None]:
    global _seconds
    started = time.monotonic()
    try:
        yield
    finally:
        _seconds += time.monotonic() - started


def cuda_home() -> Path:
    """The CUDA toolkit that torch would build with. It may not exist."""
    from torch.utils import cpp_extension

    given = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or cpp_extension.CUDA_HOME
    return Path(given or "/usr/local/cuda")


def missing_for_nvcc(is_simulated: bool) -> list[str]:
    has_nvcc = shutil.which("nvcc") or (cuda_home() / "bin" / "nvcc").exists()
    present = {"a GPU": not is_simulated, "nvcc": has_nvcc, "ninja": shutil.which("ninja")}
    return [name for name, found in present.items() if not found]


def cached_build(key: str, build: Callable[[str, Path], object]) -> Path:
    """Returns the path of a shared object. One worker builds it while the others wait.

    `build` takes a module name and a folder, and writes NAME.so to that folder.
    """
    name = f"mutkern_{key[:16]}"
    shared_object = cache.place("extensions", f"{name}.so")

    def compile_it(_: int) -> bytes:
        with cache.scratch() as folder:
            try:
                build(name, folder)
            except BuildError as error:
                if not _ERROR_IN_SOURCE.match(error.cause):  # such as a missing library, which may yet come
                    raise
                return _FAILED + error.cause.encode()
            return Path(folder, f"{name}.so").read_bytes()

    if shared_object not in _results:
        with _timed():
            try:
                (code,) = cache.share("host-code", [key], compile_it)
            except BuildError as error:
                code = _FAILED + error.cause.encode()
            has_failed = code.startswith(_FAILED)
            if not has_failed and (not shared_object.exists() or shared_object.read_bytes() != code):
                write_atomically(shared_object, code)
        _results[shared_object] = code.removeprefix(_FAILED).decode() if has_failed else None
    if (cause := _results[shared_object]) is not None:
        raise BuildError(cause)
    return shared_object


_host_part = functools.lru_cache(maxsize=64)(host_part)


def build_with_nvcc(files: Mapping[str, str], settings: object, device: Device, builder: Builder) -> Path:
    if missing := missing_for_nvcc(device.is_simulated):
        raise MachineError(
            "this extension's host code needs a GPU, nvcc and ninja, and this run lacks "
            f"{' and '.join(missing)}. Triton kernels and most uses of load_inline need none of them"
        )
    host_sources = {name: _host_part(text) for name, text in files.items()}

    def build(name: str, folder: Path) -> None:
        for file, text in host_sources.items():
            write_atomically(Path(folder, "sources", file), text.encode())
        sources = [str(Path(folder, "sources", f)) for f in host_sources if f.endswith(SOURCE_SUFFIXES)]
        targets = dict.fromkeys(("TORCH_CUDA_ARCH_LIST", "TVM_FFI_CUDA_ARCH_LIST"), f"{device.arch / 10:.1f}")
        try:
            with patched(os, environ=os.environ | targets):
                builder(name, sources, folder)
        except RuntimeError as error:
            raise BuildError(first_error_line(str(error)).replace(f"{folder}/", "")) from None

    return cached_build(
        cache.digest(host_sources, HOOK, repr(settings), device.arch, versions(), PYTHON), build
    )


def first_error_line(log: str) -> str:
    """The first error message of the compiler or linker in a build log."""
    lines = log.strip().splitlines() or [""]
    return next((line.strip() for line in lines if _ERROR_LINE.search(line)), lines[0])
