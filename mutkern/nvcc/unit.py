"""One source as the build compiled it, and further device passes over it."""

import functools
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from mutkern import cache
from mutkern.errors import MachineError
from mutkern.nvcc.build import Build
from mutkern.nvcc.wrapper import KEPT, edited_files, errors_by_variant
from mutkern.ptx import syntax
from mutkern.ptx.extract import extract, fingerprint, reachable
from mutkern.ptx.variables import as_parameters

_FUNCTION_START = re.compile(r"^(?=(?:\.(?:visible|weak|extern)\s+)*\.(?:entry|func)\b)", re.M)
_ENTRY = re.compile(r"[^(\n]*\.entry\s+([\w$]+)")
# What `assert` and `printf` would print. It has the names of files and functions, which differ in a copy.
_TEXT = re.compile(r"\$str(\$\d+)?|__unnamed_\d+")
_MACHINE_FAILED = re.compile(r"No space left|out of memory|Cannot allocate memory|Killed|No such file.*cicc")


class DeviceKernel(msgspec.Struct, frozen=True):
    """One kernel, ready for a device."""

    ptx: str
    # The name and size of each variable that the host knows too. Their addresses are its last parameters.
    variables: tuple[tuple[str, int], ...]
    code: str  # a fingerprint


class CompileFailed(Exception):
    """A device pass failed. `errors` is as `errors_by_variant` gives it."""

    def __init__(self, output: str) -> None:
        self.errors = errors_by_variant(output) or {None: output.strip().rpartition("\n")[2]}
        super().__init__(next(iter(self.errors.values())))


class _Record(msgspec.Struct):
    source: str
    directory: str
    environment: dict[str, str]
    preprocess: str
    compile: str
    outputs: dict[str, str]
    files: list[str]
    kernels: list[str]
    variables: list[str]
    dropped: dict[str, str]


class Ptx:
    """The output of a device pass. It may have thousands of kernels, so each is parsed only on demand."""

    def __init__(self, text: str, variables: Iterable[str]) -> None:
        self._head, *parts = _FUNCTION_START.split(text)
        self._variables = frozenset(variables)
        self.entries = {match[1]: part for part in parts if (match := _ENTRY.match(part))}
        self.helpers = [part for part in parts if not _ENTRY.match(part)]

    @functools.cached_property
    def common(self) -> syntax.Module:
        """All but the kernels."""
        return syntax.parse("".join((self._head, *self.helpers)))

    @functools.cached_property
    def _mentions(self) -> dict[str, set[str]]:
        return {function.name: _words(function.text) for function in self.common.functions if function.body}

    def kernel(self, name: str) -> DeviceKernel:
        header = replace(self.common, variables=(), functions=()).text
        own = syntax.parse(header + self.entries[name])
        module = replace(
            self.common,
            variables=(*self.common.variables, *own.variables),
            functions=(*self.common.functions, *own.functions),
        )
        used = reachable(_words(self.entries[name]), self._mentions)
        shared = tuple(v.name for v in module.variables if v.name in self._variables and v.name in used)
        if any(variable.space == "const" and variable.name in shared for variable in module.variables):
            module = syntax.parse(re.sub(r"\.const\b", ".global", module.text))
        sizes = tuple((v.name, v.size) for v in module.variables if v.name in shared)
        module = as_parameters(module, name, shared)
        empty = (
            syntax.parse_variable(f".global .b8 {v.name}") if _TEXT.fullmatch(v.name) else v
            for v in module.variables
        )
        ptx, plain = extract(module, name), replace(module, variables=tuple(empty))
        code = fingerprint(ptx if plain == module else extract(plain, name))
        return DeviceKernel(ptx, sizes, cache.digest(code, shared))


def _words(ptx: str) -> set[str]:
    return set(re.findall(r"[\w$]+", ptx))


@dataclass(frozen=True)
class Unit:
    """`key` stands for the preprocessed source and all flags."""

    build: Build
    key: str

    @property
    def record(self) -> _Record:
        return _read_record(self.build.folder / "units" / self.key / "unit.json")

    @property
    def ptx(self) -> Ptx:
        return _read_ptx(self)

    @property
    def kernel_names(self) -> frozenset[str]:
        return frozenset(self.record.kernels)

    def kernel(self, name: str) -> DeviceKernel:
        key = cache.digest(cache.code_version("nvcc", "ptx"), self.key, name)
        if (data := cache.get("nvcc-kernels", key)) is None:
            cache.put("nvcc-kernels", key, data := msgspec.json.encode(self.ptx.kernel(name)))
        return msgspec.json.decode(data, type=DeviceKernel)

    def compile(self, edited: Mapping[str, str], prelude: str) -> Ptx:
        """Runs the project's own preprocessor and device compiler on other texts of some files."""
        return Ptx(self._run(edited, prelude, "", "ptx"), self.record.variables)

    def macros(self) -> dict[str, str]:
        """The text of each macro, as the device pass ends."""
        return dict(re.findall(r"^#define (\w+)(.*)", self._run({}, "", "-dM", "text"), re.M))

    def _run(self, edited: Mapping[str, str], prelude: str, flags: str, output: str) -> str:
        record = self.record
        with cache.scratch() as folder:
            others = {path: str(folder / f"edited{number}") for number, path in enumerate(edited)}
            for path, other in others.items():
                Path(other).write_text(edited[path], "utf-8")
            (folder / "prelude.h").write_text(prelude)
            shutil.copyfile(self.build.folder / "units" / self.key / "id", folder / record.outputs["id"])
            steps = [f"{record.preprocess} -include {shlex.quote(str(folder / 'prelude.h'))} {flags}"]
            steps += [record.compile.replace(" --promote_warnings", "")] * (output == "ptx")
            environment = os.environ | record.environment
            environment |= self.build.environment(environment) | edited_files(others)
            line = " && ".join(steps).replace(KEPT, str(folder))
            run = subprocess.run(line, shell=True, cwd=record.directory, env=environment, capture_output=True)
            said = (run.stdout + run.stderr).decode(errors="replace")
            if run.returncode and (run.returncode > 125 or _MACHINE_FAILED.search(said)):
                raise MachineError(
                    f"the compiler failed on {Path(record.source).name}: {CompileFailed(said)}"
                )
            if run.returncode:
                raise CompileFailed(said)
            return (folder / record.outputs[output]).read_text("latin-1")


def units_of(build: Build) -> list[Unit]:
    return [Unit(build, path.name) for path in sorted((build.folder / "units").iterdir())]


def unit_with_image(build: Build, digest: str, symbol: str) -> Unit | None:
    """The unit that a binary has a kernel or a variable from. -rdc links units into a new image."""
    if (link := build.folder / "images" / digest).exists():
        return Unit(build, link.resolve().name)
    linked = (unit for unit in units_of(build) if "--device-c" in unit.record.compile)
    found = [unit for unit in linked if symbol in (*unit.record.kernels, *unit.record.variables)]
    if len(found) > 1 and len({u.kernel(symbol).code for u in found if symbol in u.kernel_names}) > 1:
        raise syntax.PtxError(f"with -rdc, mutkern cannot tell apart the kernels that are named {symbol}")
    return found[0] if found else None


@functools.cache
def _read_record(path: Path) -> _Record:
    return msgspec.json.decode(path.read_bytes(), type=_Record)


@functools.lru_cache(maxsize=4)
def _read_ptx(unit: Unit) -> Ptx:
    return Ptx((unit.build.folder / "units" / unit.key / "ptx").read_text("latin-1"), unit.record.variables)
