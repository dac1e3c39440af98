"""Builds the host code of `load_inline` with the C++ compiler alone, and with torch's headers precompiled."""

import contextlib
import functools
import os
import re
import shutil
import subprocess
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

import torch
from cuda import pathfinder

from mutkern import cache
from mutkern.compile import nvrtc
from mutkern.device.base import SIMULATED_MULTIPROCESSORS, Device
from mutkern.device.capabilities import CAPABILITIES
from mutkern.device.interop import host_build, host_source
from mutkern.device.interop.host_build import BuildError
from mutkern.errors import MachineError
from mutkern.files import read_text, write_atomically

_PRELUDE = read_text(Path(__file__).with_name("host_prelude.h"))
_STAND_INS = read_text(Path(__file__).with_name("simulated_cuda.h"))
_TORCH = Path(torch.__file__).parent
_ANY_OF_TORCH = re.compile(r"\b(torch|at|c10)\s*(::|;)|ATen/|\b(TORCH_(?!EXTENSION_NAME)|AT_|C10_)")
_REST_OF_TORCH = re.compile(r"\btorch::(nn|autograd|fft|special|linalg|jit|optim|nested|python)\b")
_MAY_NEED_REST_OF_TORCH = re.compile(
    r"not a member of '(torch|std)|'torch::\S+ has not been|in namespace '|incomplete type"
)
# With these, main.cpp could change the meaning of cuda.cu if both were one translation unit.
_NOT_ONLY_DECLARATIONS = re.compile(
    r"#\s*(define|undef)|\b(using|static|struct|class|enum|const(expr)? \w+ \w+ =)"
)
_MAY_BE_FROM_JOINING = re.compile(r"redefinition|redeclar|ambigu|conflicting|default argument given")
_CUDA_LIBRARY = re.compile(
    r"\b(cublas|cudnn|cufft|cusolver|cusparse|curand|thrust|cub\b|cutlass|cute\b|nccl)", re.I
)
# Words near an error which suggest that nvcc would have accepted the code.
_CUDA_WORDS = re.compile(
    r"\b__[a-z]|\bcu(da)?[A-Z_]|\bCU[A-Za-z]|CUDA|cuda::|<<<|mutkern|\b(thread|block|grid)(Idx|Dim)'|half|nv_|wmma"
    r"|cooperative_groups|\bcg::|Accessor|PtrTraits|acc_type"
    r"|'(\w+pi|rcbrt|normcdf\w*|erf\w+|\w+(min|max))f?' was not"
)


class NeedsNvcc(MachineError):
    """The C++ compiler cannot build host code that nvcc may accept."""


@dataclass(frozen=True)
class Sources:
    """What `load_inline` was given."""

    cpp: str  # with the module's definition
    cuda: str
    headers: tuple[tuple[str, str], ...]
    cpp_flags: tuple[str, ...]
    cuda_flags: tuple[str, ...]
    linker_flags: tuple[str, ...]
    folders: tuple[str, ...]


def build(sources: Sources, device: Device) -> Path:
    """Returns the shared object. Raises BuildError for a fault of the source, and otherwise NeedsNvcc."""
    files = _translated(sources, device.is_simulated)
    stand_ins = _stand_ins(device.capability) if device.is_simulated else ""
    # A mutant's kernel may have other lines than the original's.
    texts = {name: re.sub(r"(\\?\n)+", "\n", text) for name, text in files.items()}
    key = cache.digest(texts, astuple(sources)[3:], stand_ins, _toolchain(device.is_simulated), _own_code())
    try:
        return host_build.cached_build(key, functools.partial(_build, files, sources, stand_ins))
    except BuildError as error:
        place = re.match(r"([^:\s]+):(\d+):", error.cause)
        lines = files.get(place[1], "").split("\n") if place else []
        line = "".join(lines[int(place[2]) - 1 :][:1]) if place else ""
        context = re.sub(r'"[^"]*"', "", line) + error.cause.partition("; did you mean")[0].partition(": ")[2]
        if device.is_simulated and (library := _CUDA_LIBRARY.search(context)):
            raise MachineError(
                f"the extension's host code uses {library[1].lower()}, which needs a GPU"
            ) from None
        is_plain_cpp = (
            place and place[1] in files and not (_CUDA_WORDS.search(context) or _CUDA_LIBRARY.search(context))
        )
        if (
            is_plain_cpp
            or (place and place[1] == "main.cpp" and not device.is_simulated)
            or "cannot find -l" in context
        ):
            raise
        raise NeedsNvcc(error.cause) from None


@functools.lru_cache(maxsize=64)
def _translated(sources: Sources, is_simulated: bool) -> dict[str, str]:
    files = {"cuda.cu": sources.cuda, **dict(sources.headers)}
    translated = {"main.cpp": host_source.for_host(sources.cpp, is_simulated)}
    for name, text in files.items():
        others = "\n".join(other for other in files.values() if other is not text)
        translated[name] = host_source.as_cpp(text, is_simulated, others)
    return translated


def _stand_ins(capability: int) -> str:
    limits = CAPABILITIES[capability]
    values = {
        "CAPABILITY": capability,
        "MULTIPROCESSORS": SIMULATED_MULTIPROCESSORS,
        "RESIDENT_THREADS": limits.resident_threads,
        "SHARED_BYTES": limits.shared_bytes,
    }
    return "".join(f"#define MUTKERN_{name} {value}\n" for name, value in values.items()) + _STAND_INS


@functools.cache
def _own_code() -> str:
    return cache.digest(_PRELUDE, host_build.HOOK, read_text(Path(__file__)))


@functools.cache
def _compiler() -> str:
    if not (compiler := shutil.which(os.environ.get("CXX") or "c++") or shutil.which("g++")):
        raise MachineError("a C++ extension needs a C++ compiler. Install g++, or set CXX")
    return compiler


@functools.cache
def _toolchain(is_simulated: bool) -> list[str]:
    """All that a precompiled header depends on."""
    version = _run(["--version"], Path())
    return [version, torch.__version__, nvrtc.version(), host_build.PYTHON, *_common_flags(is_simulated)]


@functools.cache
def _common_flags(is_simulated: bool) -> list[str]:
    python = Path(sysconfig.get_path("include"))
    if not (python / "Python.h").is_file():
        raise MachineError(
            f"a C++ extension needs Python's headers, and {python} lacks them. Install python3-dev"
        )
    toolkit = (
        [] if is_simulated else [host_build.cuda_home() / "include", host_build.cuda_home() / "include/cccl"]
    )
    folders = [
        _TORCH / "include",
        _TORCH / "include/torch/csrc/api/include",
        python,
        *toolkit,
        *nvrtc.search_path(),
    ]
    folders += [] if is_simulated else sorted(_TORCH.parent.glob("nvidia/*/include"))  # cuBLAS and the like
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    flags = ["-O0", "-w", "-fPIC", "-pipe", "-DTORCH_API_INCLUDE_EXTENSION_H", abi]
    return flags + [f"-isystem{folder}" for folder in folders if folder.is_dir()]


def _standard(flags: Sequence[str]) -> str:
    """torch's own C++ standard, or a later one that the flags ask for."""
    own = re.search(r"-std=c\+\+(\d\d)", read_text(_TORCH / "utils" / "cpp_extension.py"))
    asked = re.findall(r"-std[= ](?:c|gnu)\+\+(\d\d)\b", " ".join(flags))
    return f"-std=c++{max([own[1] if own else '20', *asked])}"


def _run(arguments: Sequence[str | Path], folder: Path) -> str:
    environment = os.environ | {"LC_ALL": "C"}
    done = subprocess.run(
        [_compiler(), *arguments],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        raise BuildError(host_build.first_error_line(done.stderr))
    return done.stdout


def _precompiled(flags: Sequence[str], is_simulated: bool) -> Path:
    """A folder with prelude.h, its precompiled form, and hook.o."""
    key = cache.digest(flags, _toolchain(is_simulated), _PRELUDE, host_build.HOOK)[:16]
    folder = cache.place("precompiled", key)
    with cache.lock(f"precompiled-{key}"):
        if not all((folder / name).is_file() for name in ("prelude.h", "prelude.h.gch", "hook.o")):
            write_atomically(folder / "prelude.h", _PRELUDE.encode())
            with cache.scratch() as scratch:
                write_atomically(scratch / "hook.cpp", host_build.HOOK.encode())
                try:
                    _run([*flags, "-c", "hook.cpp"], scratch)
                    _run([*flags, "-x", "c++-header", folder / "prelude.h", "-o", "prelude.h.gch"], scratch)
                except BuildError as error:
                    raise MachineError(f"torch's headers do not compile: {error.cause[:400]}") from None
                for name in ("hook.o", "prelude.h.gch"):
                    (scratch / name).replace(folder / name)
    return folder


def _macros(flags: Sequence[str]) -> str:
    """-D and -U as lines of source. As flags, they could make the precompiled header unusable."""
    joined = re.sub(r"(?<![^\0])(-[DU])\0", r"\1", "\0".join(flags)).split("\0")
    found = filter(None, (re.fullmatch(r"-([DU])(\w+)(\(.*?\))?(?:=(.*))?", flag) for flag in joined))
    return "".join(
        f"#undef {m[2]}\n"
        + (f"#define {m[2]}{m[3] or ''} {'1' if m[4] is None else m[4]}\n" if m[1] == "D" else "")
        for m in found
    )


def _build(files: Mapping[str, str], sources: Sources, stand_ins: str, name: str, folder: Path) -> None:
    """Tries the quickest way first: one translation unit, and only the part of torch that most code uses."""
    for header, _ in sources.headers:
        if (folder / header).resolve().is_relative_to(folder.resolve()):
            write_atomically(folder / header, files[header].encode())
    start = f"#define TORCH_EXTENSION_NAME {name}\n{stand_ins}\n"
    cpp = f'{_macros(sources.cpp_flags)}#line 1 "main.cpp"\n{files["main.cpp"]}\n'
    cuda = f'{_macros(sources.cuda_flags)}#line 1 "cuda.cu"\n{files["cuda.cu"]}\n'
    is_joined = not (sources.cuda and _NOT_ONLY_DECLARATIONS.search(cpp))
    text = "\n".join(files.values())
    part = "ALL" if _REST_OF_TORCH.search(text) else "TENSORS" if _ANY_OF_TORCH.search(text) else "NONE"
    standard, is_simulated = _standard([*sources.cpp_flags, *sources.cuda_flags]), bool(stand_ins)
    own_flags = ["-I.", *(f"-I{path}" for path in sources.folders)]
    if re.search(r"intrin\.h|omp\.h", cpp + cuda):  # otherwise these only tune the code
        own_flags += [flag for flag in sources.cpp_flags if flag.startswith(("-m", "-fopenmp"))]
    while True:
        flags = [*_common_flags(is_simulated), standard, f"-DMUTKERN_{part}_OF_TORCH"]
        precompiled = _precompiled(flags, is_simulated)
        flags += ["-include", str(precompiled / "prelude.h"), "-Wfatal-errors", *own_flags]
        units = [cpp + cuda] if is_joined else [cpp, cuda]
        try:
            for i, unit in enumerate(units):
                write_atomically(folder / f"unit{i}.cpp", (start + unit).encode())
                _run([*flags, "-c", f"unit{i}.cpp"], folder)
            break
        except BuildError as error:
            if is_joined and sources.cuda and _MAY_BE_FROM_JOINING.search(error.cause):
                is_joined = False
            elif part != "ALL" and _MAY_NEED_REST_OF_TORCH.search(error.cause):
                part = "ALL"
            else:
                raise BuildError(error.cause.removeprefix("./")) from None
    objects = [*(f"unit{i}.o" for i in range(len(units))), str(precompiled / "hook.o")]
    _run(["-shared", *objects, *_libraries(sources.linker_flags, is_simulated), "-o", f"{name}.so"], folder)


def _libraries(given: Sequence[str], is_simulated: bool) -> list[str]:
    # A CUDA build of torch has loaded the real runtime, which must not take the place of the stand-ins.
    flags = [
        *host_build.LINKER_FLAGS,
        "-Wl,-Bsymbolic-functions",
        "-Wl,--no-as-needed",
        f"-L{_TORCH / 'lib'}",
    ]
    flags += ["-lc10", "-ltorch_cpu", "-ltorch", "-ltorch_python"]
    if is_simulated:
        return flags + [flag for flag in given if not re.match(r"-l(cu|nv|nccl|\w+_cuda)", flag)]
    toolkit = [host_build.cuda_home() / name for name in ("lib64", "lib", "lib64/stubs")]
    flags += ["-lc10_cuda", "-ltorch_cuda", *(f"-L{path}" for path in toolkit)]
    return flags + [_as_torch_has_it(flag) for flag in ("-lcudart", *given)]


def _as_torch_has_it(flag: str) -> str:
    """Turns `-lcublas` into the path of the library that torch loads. A toolkit may have another, or none."""
    if re.fullmatch(r"-l(cudart|cublas(Lt)?|cudnn|cufft|curand|cusolver|cusparse)", flag):
        with contextlib.suppress(RuntimeError):
            return str(pathfinder.load_nvidia_dynamic_lib(flag[2:]).abs_path or flag)
    return flag
