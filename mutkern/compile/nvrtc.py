"""Compiles CUDA C++ to PTX. Many mutants share one call of NVRTC, each in its own namespace."""

import ctypes
import functools
import itertools
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from cuda import bindings, pathfinder
from cuda.bindings import nvrtc

from mutkern import cache, installation
from mutkern.compile import prelude, standard_library
from mutkern.compile.kernel import CompileError, Kernel, Parameter
from mutkern.errors import MachineError
from mutkern.ptx import lines, syntax
from mutkern.ptx.extract import extract
from mutkern.ptx.variables import as_parameters

WITH_LINES = "--generate-line-info"  # an option of a unit, which keeps its lines in the PTX


@dataclass(frozen=True)
class Unit:
    """One kernel to compile: `name` is a C++ expression such as `scale<float, 4>`."""

    file: str
    source: str
    name: str
    arch: int
    headers: tuple[tuple[str, str], ...] = ()
    options: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()  # `__device__` variables whose addresses follow the kernel's arguments


@functools.cache
def version() -> str:
    """NVRTC's version. Raises MachineError if NVRTC or its headers are missing."""
    major, minor = _release()
    _include_folder()  # without it, a mutant that needs a header would look like one that does not compile
    return f"{major}.{minor}"


@functools.cache
def _release() -> tuple[int, int]:
    wanted = int(bindings.__version__.partition(".")[0])
    try:
        if wanted == 12:  # those bindings would take NVRTC 13 if it is there, unless one is loaded already
            files = (Path(root, "nvidia", "cuda_nvrtc", "lib", "libnvrtc.so.12") for root in sys.path)
            if file := next(filter(Path.is_file, files), None):
                ctypes.CDLL(str(file))
        _, major, minor = nvrtc.nvrtcVersion()
    except Exception as error:
        cure = installation.nvrtc_command(wanted)
        raise MachineError(f"NVRTC cannot be loaded ({type(error).__name__}). Run `{cure}`") from None
    return major, minor


@functools.lru_cache(maxsize=256)
def compile_unit(unit: Unit) -> Kernel:
    (result,) = compile_batch([unit])
    if isinstance(result, CompileError):
        raise result
    return result


def compile_batch(units: Sequence[Unit]) -> list[Kernel | CompileError]:
    """Compiles many units. Each result is the same as if the unit had been compiled alone."""
    results = {unit: found for unit in units if (found := _load(unit)) is not None}
    batches: dict[object, list[Unit]] = {}
    for unit in dict.fromkeys(units):
        if unit not in results:
            shared = (unit.file, unit.arch, unit.options, _system_headers(unit))
            key = shared if _fits_in_namespace(unit) else unit
            batches.setdefault(key, []).append(unit)
    for batch in batches.values():
        for unit, result in _compile_verified(batch).items():
            _store(unit, result)
            results[unit] = result
    return [results[unit] for unit in units]


def _compile_verified(units: list[Unit]) -> dict[Unit, Kernel | CompileError]:
    """Compiles a batch, or each unit alone if the namespaces change the code.

    In a namespace, a source's own `max` hides CUDA's, which can change the meaning without an error. A batch
    holds mutants of one source, so compiling one of them alone shows whether that happened.
    """
    results = _compile_around_errors(units)
    built = [unit for unit in units if isinstance(results[unit], Kernel)]
    if len(units) == 1 or not built or _compile_around_errors(built[:1])[built[0]] == results[built[0]]:
        return results
    return {unit: _compile_around_errors([unit])[unit] for unit in units}


def _compile_around_errors(units: list[Unit]) -> dict[Unit, Kernel | CompileError]:
    """Compiles a batch, and splits it until each error is traced to one unit."""
    try:
        return dict(zip(units, _compile_together(units), strict=True))
    except CompileError as error:
        log = str(error)
    errors = [line for line in log.splitlines() if "error" in line]
    if len(units) == 1:
        return {units[0]: CompileError((errors or [log])[0].removeprefix("unit0/"))}
    # A unit gets an error only if it fails alone, so each one that the log names is compiled separately.
    suspects = [u for i, u in enumerate(units) if any(line.startswith(f"unit{i}/") for line in errors)]
    parts = [[unit] for unit in suspects] + [[unit for unit in units if unit not in suspects]]
    results = {}
    for part in parts if suspects else (units[::2], units[1::2]):
        results.update(_compile_around_errors(part) if part else {})
    return results


def _directives(unit: Unit) -> list[str]:
    stripped = (line.strip() for line in unit.source.splitlines())
    return [line[1:].strip() for line in stripped if line.startswith("#")]


def _system_headers(unit: Unit) -> tuple[str, ...]:
    named = (d[len("include") :].strip() for d in _directives(unit) if d.startswith("include"))
    return _implied_headers(unit) + tuple(name for name in named if name.startswith("<"))


def _implied_headers(unit: Unit) -> tuple[str, ...]:
    text = _whole_text(unit)
    rounding = (header for word, header in prelude.IMPLIED_HEADERS.items() if word in text)
    return tuple(f"<{header}>" for header in (*standard_library.implied_headers(text), *rounding))


def _whole_text(unit: Unit) -> str:
    return "\n".join((unit.source, *(header for _, header in unit.headers), *unit.options))


def _fits_in_namespace(unit: Unit) -> bool:
    """Whether a source can be batched without seeing or disturbing the other sources."""
    directives = _directives(unit)
    after_includes = [d for d in directives if not d.startswith(("include <", "include<"))]
    includes_come_first = directives[len(directives) - len(after_includes) :] == after_includes
    plain = all(d.startswith(("pragma unroll", "define", "undef")) for d in after_includes)
    return plain and includes_come_first and '"C"' not in unit.source and "__COUNTER__" not in unit.source


def _compile_together(units: list[Unit]) -> list[Kernel]:
    alone = len(units) == 1
    headers = _implied_headers(units[0]) if alone else _system_headers(units[0])
    text = [standard_library.promoting_overloads("".join(map(_whole_text, units)))]
    text += [*(f"#include {header}" for header in headers), prelude.MACROS, prelude.REFLECTION]
    names = [unit.name if alone else f"unit{i}::{unit.name}" for i, unit in enumerate(units)]
    for i, unit in enumerate(units):
        source = f'#line 1 "unit{i}/{unit.file}"\n{unit.source}\n'
        signature = f"mutkern::signature<decltype(&{unit.name})>"
        source += f'extern "C" {{ __device__ {signature} mutkern_signature{i}; }}'
        text.append(source if alone else f"namespace unit{i} {{\n{source}\n}}")
        definitions = (words for words in map(str.split, _directives(unit)) if words[:1] == ["define"])
        text += [f"#undef {words[1].partition('(')[0]}" for words in definitions if words[1:] and not alone]
    ptx, symbols = _run_nvrtc("\n".join(text), names, units[0])
    module = syntax.parse(lines.as_pragmas(ptx) if WITH_LINES in units[0].options else ptx)
    variables = {variable.name: variable for variable in module.variables}
    return [
        Kernel(
            unit.name,
            extract(as_parameters(module, symbol, unit.variables), symbol),
            _parameters(variables[f"mutkern_signature{i}"])
            + (Parameter("void", 1, True),) * len(unit.variables),
        )
        for i, (unit, symbol) in enumerate(zip(units, symbols, strict=True))
    ]


def _parameters(signature: syntax.Variable) -> tuple[Parameter, ...]:
    data = bytes(int(value) for value in signature.initial)
    codes = (int.from_bytes(data[i : i + 4], "little") for i in range(0, signature.size - 4, 4))
    return tuple(Parameter(prelude.KINDS[code % 16 // 2], code // 16, bool(code % 2)) for code in codes)


def _run_nvrtc(source: str, names: list[str], unit: Unit) -> tuple[str, list[str]]:
    headers = standard_library.HEADERS | dict(unit.headers)
    header_names, header_texts = [n.encode() for n in headers], [t.encode() for t in headers.values()]
    program = _checked(
        nvrtc.nvrtcCreateProgram(source.encode(), b"batch.cu", len(headers), header_texts, header_names)
    )
    try:
        for name in names:
            _checked(nvrtc.nvrtcAddNameExpression(program, name.encode()))
        arch = "90a" if unit.arch == 90 else unit.arch  # plain sm_90 lacks wgmma and setmaxnreg
        options = [f"--gpu-architecture=compute_{arch}", "-w", *(f"-I{path}" for path in search_path())]
        if not any(option.startswith(("-std", "--std")) for option in unit.options):
            options.append("--std=c++17")
        if _release() >= (12, 9):  # since then NVRTC starts the CUDA driver for a cache of its own
            options.append("--no-cache")
        options += unit.options
        result = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if result[0] == nvrtc.nvrtcResult.NVRTC_ERROR_COMPILATION:
            raise CompileError(_read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog))
        if result[0] == nvrtc.nvrtcResult.NVRTC_ERROR_INVALID_OPTION:
            log = _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise MachineError(f"NVRTC refuses a compiler flag: {log.strip()}")
        _checked(result)
        symbols = [_checked(nvrtc.nvrtcGetLoweredName(program, name.encode())).decode() for name in names]
        return _read(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX), symbols
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _read(program: Any, get_size: Any, get_text: Any) -> str:
    buffer = bytearray(_checked(get_size(program)))
    _checked(get_text(program, buffer))
    return buffer.rstrip(b"\0").decode(errors="replace")


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise MachineError(f"NVRTC failed: {result[0].name}")
    return result[-1]


@functools.cache
def _include_folder() -> Path:
    """The headers of the loaded NVRTC's major version: those from pip, or else those of its CUDA toolkit."""
    major, _ = _release()
    package = "cuda_runtime" if major == 12 else f"cu{major}"
    folders = [Path(root, "nvidia", package, "include") for root in sys.path]
    if library := pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path:
        folders.append(Path(library).resolve().parents[1] / "include")
    for folder in folders:
        if (folder / "cuda_fp16.h").is_file():
            return folder.absolute()
    raise MachineError(f"the headers of CUDA {major} are missing. Run `{installation.nvrtc_command(major)}`")


@functools.cache
def search_path() -> tuple[Path, ...]:
    """The runtime's headers, then those of CCCL (libcu++ and CUB) and of the compiler, which <mma.h> needs.

    The wheels of the last two are for CUDA 13, but also work with NVRTC 12. A toolkit can stand in for them.
    """
    runtime = _include_folder()
    places = [runtime, *(Path(root, "nvidia", "cu13", "include") for root in sys.path)]
    places.append(Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "include"))
    folders = [runtime]
    for file in ("cuda/std/version", "crt/mma.h"):
        found = (
            folder for place in places for folder in (place, place / "cccl") if (folder / file).is_file()
        )
        folders += [folder.absolute() for folder in itertools.islice(found, 1)]
    return tuple(dict.fromkeys(folders))


def has_header(name: str) -> bool:
    return name in standard_library.HEADERS or any((folder / name).is_file() for folder in search_path())


@functools.cache
def _header_versions() -> list[str]:
    files = ("cuda_fp16.h", "cuda/std/__cccl/version.h", "crt/mma.hpp")
    paths = (folder / file for folder in search_path() for file in files)
    return [cache.digest(path.read_text("latin-1")) for path in paths if path.is_file()]


def _key(unit: Unit) -> str:
    return cache.digest(cache.code_version("compile", "ptx"), version(), _header_versions(), astuple(unit))


def _store(unit: Unit, result: Kernel | CompileError) -> None:
    entry = str(result) if isinstance(result, CompileError) else astuple(result)
    cache.put("nvrtc", _key(unit), json.dumps(entry).encode())


def _load(unit: Unit) -> Kernel | CompileError | None:
    if (data := cache.get("nvrtc", _key(unit))) is None:
        return None
    entry = json.loads(data)
    if isinstance(entry, str):
        return CompileError(entry)
    return Kernel(entry[0], entry[1], tuple(Parameter(*fields) for fields in entry[2]))
