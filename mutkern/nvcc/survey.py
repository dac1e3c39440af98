"""Finds out, with one device pass, which functions of the mutated files each kernel of a unit contains."""

import collections
import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from mutkern import cache
from mutkern.corpus.program import Program
from mutkern.errors import MutkernError
from mutkern.files import read_text
from mutkern.mutate.embedded import embedded_cuda, is_cuda
from mutkern.mutate.python import PythonSource
from mutkern.mutate.rewrite import Edit, splice
from mutkern.nvcc.build import Build
from mutkern.nvcc.functions import Function, functions_of, qualifying_macros
from mutkern.nvcc.unit import CompileFailed, Ptx, Unit
from mutkern.ptx.extract import reachable

# A kernel's template arguments cannot always be written out, so an instantiation is known by this hash.
PRELUDE = """\
__host__ __device__ constexpr long long mutkern_hash(const char* text) {
  long long hash = 0;
  for (; *text; ++text) hash = (hash * 257 + (unsigned char)*text) % 9007199254740881LL;
  return hash;
}
"""
OWN_HASH = "constexpr long long mutkern_own = mutkern_hash(__PRETTY_FUNCTION__);"
_SHOW_HASH = f'{OWN_HASH} asm volatile("// mutkern kernel %0" :: "n"(mutkern_own));'


def marker(path: str, function: Function) -> str:
    """A statement that leaves a comment in the PTX of each kernel that has the function."""
    return f'asm volatile("// mutkern function {marker_name(path, function)}");'


def marker_name(path: str, function: Function) -> str:
    return cache.digest(path, function.body)[:12]


def count_markers(ptx: Ptx, entry: str) -> dict[str, int]:
    """How often each marker is in a kernel and in the functions that it calls."""
    helpers = {
        match[1]: text
        for text in ptx.helpers
        if (match := re.search(r"\s([\w$]+)\s*\(", text[text.index(".func") + 5 :]))
    }
    texts = {entry: ptx.entries[entry], **helpers}
    uses = {name: set(re.findall(r"[\w$]+", text)) & helpers.keys() for name, text in texts.items()}
    whole = "".join(texts[name] for name in reachable({entry}, uses))
    return dict(collections.Counter(re.findall(r"// mutkern function (\w+)", whole)))


class Instance(msgspec.Struct):
    """One compiled kernel."""

    hash: int | None  # None if its definition was not found
    markers: dict[str, int]


class _Found(msgspec.Struct):
    macros: dict[str, frozenset[str]]
    instances: dict[str, Instance] | None  # None if the markers do not compile


@dataclass(frozen=True)
class Place:
    """Where the compiler read the text of a mutated file. A JIT may have copied it into a file of its own."""

    file: str  # the name in the program
    path: str
    start: int
    end: int


class Survey:
    """What one unit has of a program's files."""

    def __init__(self, unit: Unit, program: Program) -> None:
        self.unit, self._program = unit, program
        self.places = list(self._find_places())

    @functools.cached_property
    def own_files(self) -> dict[str, str]:
        """The text of each of its files that is the project's, rather than a dependency's."""
        build, record = self.unit.build, self.unit.record
        homes = [build.folder, *(build.in_copy(path).parent for path in self._program.library)]
        texts = {}
        for path in map(Path, record.files):
            if str(path) == record.source or any(map(path.is_relative_to, homes)):
                try:
                    texts[str(path)] = read_text(path)
                except MutkernError:  # it is not a mutated file, and can be compiled as it is
                    continue
        return texts

    def _find_places(self) -> Iterator[Place]:
        build, read = self.unit.build, self.unit.record.files
        inside = (
            Path(path)
            for path in read
            if path.startswith(f"{build.folder}/") or path == self.unit.record.source
        )
        generated = [
            str(path) for path in inside if build.in_root(path) == path or not build.in_root(path).exists()
        ]
        for file, text in self._program.sources:
            if (path := str(build.in_copy((self._program.folder / file).resolve()))) in read:
                if self.own_files.get(path) != text:
                    raise MutkernError(f"the build rewrites {file}. Mutate the file that it is made from")
                yield Place(file, path, 0, len(text))
                continue
            for path, code in itertools.product(generated, _cuda_in(file, text)):
                if (start := self.own_files.get(path, "").find(code)) >= 0:
                    yield Place(file, path, start, start + len(code))

    @functools.cached_property
    def key(self) -> str:
        return cache.digest(cache.code_version("nvcc", "ptx", "mutate"), self.unit.key, repr(self.places))

    @functools.cached_property
    def _found(self) -> _Found:
        (data,) = cache.share("nvcc-surveys", [self.key], lambda _: msgspec.json.encode(self._compile()))
        return msgspec.json.decode(data, type=_Found)

    def _compile(self) -> _Found:
        macros = qualifying_macros(self.unit.macros())
        edits = collections.defaultdict[str, list[Edit]](list)
        for path, function in self._mutated_functions():
            if _can_be_marked(function, macros):
                edits[path].append((function.body + 1, function.body + 1, marker(path, function)))
        for path, kernel in self._kernels(macros):
            edits[path].append((kernel.body + 1, kernel.body + 1, _SHOW_HASH))
        try:
            ptx = self.unit.compile(
                {path: splice(self.own_files[path], edits[path]) for path in edits}, PRELUDE
            )
        except CompileFailed:
            return _Found(macros, None)
        hashes = {name: re.search(r"// mutkern kernel (\d+)", text) for name, text in ptx.entries.items()}
        return _Found(
            macros, {n: Instance(h and int(h[1]), count_markers(ptx, n)) for n, h in hashes.items()}
        )

    def _mutated_functions(self) -> Iterator[tuple[str, Function]]:
        for place in self.places:
            found = functions_of(self.own_files[place.path])
            yield from ((place.path, f) for f in found if place.start <= f.body < place.end)

    def _kernels(self, macros: Mapping[str, frozenset[str]]) -> Iterator[tuple[str, Function]]:
        words = ["__global__", *(name for name, meaning in macros.items() if "__global__" in meaning)]
        for path, text in self.own_files.items():
            if any(word in text for word in words):
                yield from ((path, f) for f in functions_of(text) if "__global__" in f.qualifiers(macros))

    @property
    def kernels(self) -> list[tuple[str, Function]]:
        return list(self._kernels(self._found.macros))

    def instance(self, name: str) -> Instance | None:
        return (self._found.instances or {}).get(name)

    def is_device_only(self, function: Function) -> bool:
        words = function.qualifiers(self._found.macros)
        return bool(words & {"__device__", "__global__"}) and "__host__" not in words

    def is_marked(self, function: Function) -> bool:
        return _can_be_marked(function, self._found.macros)

    def contains(self, kernel: str, path: str, function: Function) -> bool:
        """Whether a kernel has the function's code. Where that is not known, it may."""
        if (instance := self.instance(kernel)) is None or not self.is_marked(function):
            return self.is_device_only(function)
        return marker_name(path, function) in instance.markers

    def has(self, kernel: str, file: str, function: Function) -> bool:
        """The same for a function as it was found in a file of the program."""
        own = (
            (p.path, f) for p in self.places if p.file == file for f in functions_of(self.own_files[p.path])
        )
        return any(f.mentions == function.mentions and self.contains(kernel, path, f) for path, f in own)

    def functions_in(self, kernel: str) -> frozenset[str]:
        return frozenset(f.label for path, f in self._mutated_functions() if self.contains(kernel, path, f))


def survey(unit: Unit, program: Program) -> Survey:
    return _survey(unit, Program(unit.build.in_copy(program.folder), program.sources))


_survey = functools.lru_cache(maxsize=256)(Survey)


def warm_up(build: Build, keys: Sequence[str], program: Program) -> None:
    """Reads once, in the process that forks the trials, what each of them would read again."""
    for found in (survey(Unit(build, key), program) for key in keys):
        if found.places:
            found.functions_in("")


@functools.lru_cache(maxsize=16)
def _cuda_in(file: str, text: str) -> list[str]:
    if not file.endswith(".py"):
        return [text.strip()] if text.strip() else []
    return [string.code.strip() for string in embedded_cuda(PythonSource(text))] if is_cuda(text) else []


def _can_be_marked(function: Function, macros: Mapping[str, frozenset[str]]) -> bool:
    words = function.qualifiers(macros)
    is_constant = "constexpr" in words and "__global__" not in words
    return bool(words & {"__device__", "__global__"}) and "__host__" not in words and not is_constant
