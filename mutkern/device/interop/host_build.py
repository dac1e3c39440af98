"""Builds the host code of a C++ extension once with nvcc, with empty kernels and a hook on each launch."""

import ctypes
import functools
import importlib.util
import os
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mutkern import cache
from mutkern.compile import versions
from mutkern.errors import MachineError
from mutkern.files import read_text, write_atomically
from mutkern.mutate.cuda_parts import host_part
from mutkern.patching import patched

HOOK = read_text(Path(__file__).with_name("hook.cpp"))
SOURCE_SUFFIXES = (".cu", ".cpp", ".cc", ".c")
_WRAPPED = ("__cudaRegisterFunction", "__cudaGetKernel", "__cudaLaunchKernel", "cudaLaunchKernel")
LINKER_FLAGS = [f"-Wl,--wrap={name}" for name in _WRAPPED]

# A builder takes a module name, the paths of the sources and a folder. It writes NAME.so to that folder.
Builder = Callable[[str, list[str], Path], object]

_ERROR_LINE = re.compile(r": (fatal )?error\b|\bld: cannot|undefined reference|nvcc fatal")

_verified: set[Path] = set()


def require_tools(is_simulated: bool) -> None:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    has_nvcc = shutil.which("nvcc") or Path(home, "bin", "nvcc").exists()
    present = {"a GPU": not is_simulated, "nvcc": has_nvcc, "ninja": shutil.which("ninja")}
    if missing := [name for name, found in present.items() if not found]:
        raise MachineError(
            "a CUDA extension's host code needs a GPU, nvcc and ninja, and this run lacks "
            f"{' and '.join(missing)}. Triton kernels need none of them"
        )


def build(files: Mapping[str, str], settings: object, arch: int, builder: Builder) -> Path:
    """Returns the path of the built shared object. One worker builds it while the others wait."""
    host_sources = {name: host_part(text) for name, text in files.items()}
    key = cache.digest(host_sources, HOOK, repr(settings), arch, versions())
    name = f"mutkern_{key[:16]}"
    shared_object = cache.place("extensions", f"{name}.so")

    def compile_it(_: int) -> bytes:
        with cache.scratch() as folder:
            for file, text in host_sources.items():
                write_atomically(Path(folder, "sources", file), text.encode())
            sources = [str(Path(folder, "sources", f)) for f in host_sources if f.endswith(SOURCE_SUFFIXES)]
            targets = dict.fromkeys(("TORCH_CUDA_ARCH_LIST", "TVM_FFI_CUDA_ARCH_LIST"), f"{arch / 10:.1f}")
            try:
                with patched(os, environ=os.environ | targets):
                    builder(name, sources, Path(folder))
            except RuntimeError as error:
                cause = first_error_line(str(error)).replace(f"{folder}/", "")
                raise MachineError(f"the extension's host code does not build: {cause[:400]}") from None
            return Path(folder, f"{name}.so").read_bytes()

    if shared_object not in _verified:
        (code,) = cache.share("host-code", [key], compile_it)
        if not shared_object.exists() or shared_object.read_bytes() != code:
            write_atomically(shared_object, code)
        _verified.add(shared_object)
    return shared_object


def first_error_line(log: str) -> str:
    """The first error message of the compiler or linker in a build log."""
    lines = log.strip().splitlines() or [""]
    return next((line.strip() for line in lines if _ERROR_LINE.search(line)), lines[0])


@functools.cache
def import_shared_object(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


_SIZES, _ARGUMENTS = ctypes.POINTER(ctypes.c_uint), ctypes.POINTER(ctypes.c_void_p)
LAUNCH_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_char_p, _SIZES, _ARGUMENTS, ctypes.c_size_t)


@functools.cache
def launcher_setter(path: Path) -> Any:
    """The function of hook.cpp that sets the callback for a shared object's launches."""
    return ctypes.CDLL(str(path)).mutkern_set_launcher
