"""The device code of a built project's variants, compiled on demand and kept in the cache."""

import collections
from collections.abc import Collection, Mapping, Sequence

import msgspec

from mutkern import cache
from mutkern.compile.kernel import CompileError
from mutkern.corpus.program import Program
from mutkern.mutate.mutants import Mutant
from mutkern.nvcc.batch import Change, compile_changes
from mutkern.nvcc.functions import functions_of
from mutkern.nvcc.survey import Survey, survey
from mutkern.nvcc.unit import DeviceKernel, Unit


def is_swapped(mutant: Mutant) -> bool:
    """Whether it is device code in a C++ file. A JIT itself compiles what a Python file holds."""
    return mutant.language == "cuda" and not mutant.file.endswith(".py")


def change_of(found: Survey, mutant: Mutant, kernels: Collection[str]) -> Change | None:
    """The mutant's edit of a unit, for the kernels that it bears on. None unless it is device code."""
    text = dict(mutant.original.sources)[mutant.file]
    for place in (place for place in found.places if place.file == mutant.file):
        shift = place.start - (0 if place.end - place.start == len(text) else len(text) - len(text.lstrip()))
        start, end, new = mutant.edit[0] + shift, mutant.edit[1] + shift, mutant.edit[2]
        for function in functions_of(found.own_files[place.path]):
            if function.holds(start, end) and found.is_device_only(function):
                own = tuple(sorted(name for name in kernels if found.contains(name, place.path, function)))
                return Change(place.path, function, (start, end, new), own)
    return None


def _key(found: Survey, change: Change, kernel: str) -> str:
    return cache.digest(found.key, change.path, change.edit, kernel)


def _stored(found: Survey, change: Change, kernel: str) -> DeviceKernel | str | None:
    data = cache.get("nvcc-mutants", _key(found, change, kernel))
    return None if data is None else msgspec.json.decode(data, type=DeviceKernel | str)


def _compiled(found: Survey, changes: Sequence[Change]) -> list[dict[str, DeviceKernel | str]]:
    """For each change, each kernel or the compiler's error."""
    results = [{name: _stored(found, change, name) for name in change.kernels} for change in changes]
    due = collections.defaultdict[Change, list[int]](list)
    for index, (change, known) in enumerate(zip(changes, results, strict=True)):
        if missing := tuple(name for name in known if known[name] is None):
            due[Change(change.path, change.function, change.edit, missing)].append(index)
    for change, compiled in zip(due, compile_changes(found, [*due]), strict=True):
        for name in change.kernels:
            result = compiled if isinstance(compiled, str) else compiled[name]
            cache.put("nvcc-mutants", _key(found, change, name), msgspec.json.encode(result))
            for index in due[change]:
                results[index][name] = result
    return [{name: result for name, result in known.items() if result is not None} for known in results]


def kernel_of(unit: Unit, program: Program, mutant: Mutant | None, name: str) -> DeviceKernel:
    """A kernel as a mutant of the program's files has it."""
    change = (
        change_of(found := survey(unit, program), mutant, [name]) if mutant and is_swapped(mutant) else None
    )
    if not (change and change.kernels):
        return unit.kernel(name)
    if isinstance(result := _compiled(found, [change])[0][name], str):
        raise CompileError(result)
    return result


class MutantCode(msgspec.Struct):
    """How a mutant differs from the original in some kernels of one unit."""

    changed: dict[str, str]  # the fingerprint of each kernel that has other code
    compared: int  # the kernels that have the edited function
    error: str


def compile_mutants(
    unit: Unit, program: Program, wanted: Mapping[Mutant, Collection[str]]
) -> dict[Mutant, MutantCode]:
    """A worker's job. It leaves out the mutants that edit no device function of the unit."""
    found = survey(unit, program)
    changes = {m: change for m, kernels in wanted.items() if (change := change_of(found, m, kernels))}
    originals = {name: unit.kernel(name).code for name in {n for c in changes.values() for n in c.kernels}}
    codes = {}
    for mutant, results in zip(changes, _compiled(found, [*changes.values()]), strict=True):
        own = {name: result.code for name, result in results.items() if not isinstance(result, str)}
        error = next((result for result in results.values() if isinstance(result, str)), "")
        changed = {name: code for name, code in own.items() if code != originals[name]}
        codes[mutant] = MutantCode(changed, len(own), error)
    return codes
