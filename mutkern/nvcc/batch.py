"""Compiles many mutants in one device pass, and only the instantiations that the tests launch.

Each mutant gets renamed copies of the function that it edits, and of all that lead from there to a kernel.
The kernels themselves are emptied, but for a statement that instantiates their copies. If the copies do not
compile, or do not take the place of the function everywhere, its mutants get a pass each.
"""

import collections
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from json import dumps
from pathlib import Path

from mutkern.compile.prelude import IMPLIED_HEADERS
from mutkern.mutate.rewrite import Edit, splice
from mutkern.mutate.tree import line_at
from mutkern.nvcc.functions import Function, functions_of
from mutkern.nvcc.survey import OWN_HASH, PRELUDE, Survey, count_markers, marker, marker_name
from mutkern.nvcc.unit import CompileFailed, DeviceKernel, Ptx
from mutkern.nvcc.wrapper import TAG
from mutkern.ptx.extract import reachable

Located = tuple[str, Function]  # with the path of its file
Compiled = dict[str, DeviceKernel] | str  # the kernels by name, or the compiler's error


@dataclass(frozen=True)
class Change:
    """An edit within one device function, and the kernels that are wanted with it."""

    path: str
    function: Function
    edit: Edit
    kernels: tuple[str, ...]


def compile_changes(survey: Survey, changes: Sequence[Change]) -> list[Compiled]:
    done = _Batch(survey, changes).compile() if len(changes) > 1 else {}
    return [done[change] if change in done else compile_alone(survey, change) for change in changes]


def compile_alone(survey: Survey, change: Change) -> Compiled:
    """Compiles the edited file itself. Only the instantiations that are not wanted are emptied."""
    edits = collections.defaultdict[str, list[Edit]](list, {change.path: [change.edit]})
    start, end, new = change.edit
    for path, kernel in survey.kernels if (wanted := _condition(survey, change.kernels)) else ():
        body = survey.own_files[path][kernel.body : kernel.end]
        if (path, kernel) == (change.path, change.function):
            body = splice(body, [(start - kernel.body, end - kernel.body, new)])
            edits[path].remove(change.edit)
        edits[path].append((kernel.body, kernel.end, f"{{ {OWN_HASH} if constexpr ({wanted}) {body} }}"))
    try:
        ptx = _compile(survey, edits, [change])
    except CompileFailed as failure:
        return str(failure)
    return {name: ptx.kernel(name) for name in change.kernels}


def _compile(survey: Survey, edits: Mapping[str, list[Edit]], changes: Iterable[Change]) -> Ptx:
    """A rule may bring in a type of low precision whose header the project does not include."""
    added, read = (
        "".join(change.edit[2] for change in changes),
        {Path(f).name for f in survey.unit.record.files},
    )
    headers = (header for word, header in IMPLIED_HEADERS.items() if word in added and header not in read)
    prelude = "".join(f"#include <{header}>\n" for header in headers) + PRELUDE
    return survey.unit.compile({path: splice(survey.own_files[path], edits[path]) for path in edits}, prelude)


def _condition(survey: Survey, kernels: Sequence[str]) -> str:
    """C++ that holds in these instantiations. It is empty if they cannot be told from others."""
    instances = [survey.instance(name) for name in kernels]
    hashes = sorted({instance.hash or 0 for instance in instances if instance})
    return " || ".join(f"mutkern_own == {number}LL" for number in hashes) if all(instances) else ""


class _Batch:
    """The variants are numbered from 1. The first are probes, which show that the copies can be trusted."""

    def __init__(self, survey: Survey, changes: Sequence[Change]) -> None:
        self._survey, self._kernels = survey, survey.kernels
        wanted = collections.defaultdict[Located, dict[str, None]](dict)
        for change in changes:
            wanted[change.path, change.function] |= dict.fromkeys(change.kernels)
        chains = {place: self._chain(place, [*kernels]) for place, kernels in wanted.items()}
        self._chains = {place: chain for place, chain in chains.items() if chain}
        self._probes = [
            Change(path, f, (f.body + 1, f.body + 1, text), (*wanted[path, f],))
            for path, f in self._chains
            for text in ["", *[marker(path, f)] * ((path, f) not in self._kernels)]
        ]
        own = [change for change in changes if (change.path, change.function) in self._chains]
        self._variants = dict(enumerate((*self._probes, *own), 1))

    def compile(self) -> dict[Change, Compiled]:
        """Gives the result of each change that could be compiled as a copy."""
        done: dict[int, Compiled] = {}
        changes, probes = dict(self._variants), range(1, len(self._probes) + 1)
        while self._variants:
            try:
                ptx = _compile(self._survey, self._edits(), self._variants.values())
            except CompileFailed as failure:
                if not (errors := {n: e for n, e in failure.errors.items() if n and n in self._variants}):
                    return {}
                done |= errors
                self._variants = {n: change for n, change in self._variants.items() if n not in errors}
                continue
            for number, change in self._variants.items():
                entries = self._entries(ptx, number, change)
                is_usable = len(entries) == len(change.kernels)
                if is_usable and (number not in probes or self._passes(ptx, change, entries)):
                    done[number] = {name: ptx.kernel(entry) for name, entry in entries.items()}
            break
        failed = {(changes[n].path, changes[n].function) for n in probes if not isinstance(done.get(n), dict)}
        results = ((changes[number], result) for number, result in done.items() if number not in probes)
        return {change: result for change, result in results if (change.path, change.function) not in failed}

    def _passes(self, ptx: Ptx, probe: Change, entries: Mapping[str, str]) -> bool:
        """An unedited copy must have the build's own code. A marked one must be wherever the function is."""
        if not probe.edit[2]:
            return all(
                ptx.kernel(entries[name]).code == self._survey.unit.kernel(name).code for name in entries
            )
        name, instances = marker_name(probe.path, probe.function), map(self._survey.instance, entries)
        counts = [count_markers(ptx, entry).get(name) for entry in entries.values()]
        return counts == [instance and instance.markers.get(name) for instance in instances]

    def _entries(self, ptx: Ptx, number: int, change: Change) -> dict[str, str]:
        """The name of each kernel's copy. A mangled name has the length of each of its parts."""
        found = {}
        for name in {function.name for _, function in self._chains[change.path, change.function]}:
            copy = _renamed(name, number)
            for kernel in change.kernels:
                entry = (
                    copy if kernel == name else kernel.replace(f"{len(name)}{name}", f"{len(copy)}{copy}", 1)
                )
                if entry != kernel and entry in ptx.entries:
                    found[kernel] = entry
        return found

    def _chain(self, edited: Located, kernels: Sequence[str]) -> list[Located]:
        """The functions from the kernels to the edited one, with their overloads. It may be empty."""
        survey = self._survey
        if not (edited[1].name and survey.is_marked(edited[1]) and _condition(survey, kernels)):
            return []
        names, found = {edited[1].name}, {edited: None}
        while True:
            mention = re.compile(rf"\b({'|'.join(names)})\b")
            files = [path for path, text in survey.own_files.items() if mention.search(text)]
            for path, function in ((p, f) for p in files for f in functions_of(survey.own_files[p])):
                is_kernel = (path, function) in self._kernels
                if is_kernel and not any(function.name in kernel for kernel in kernels):
                    continue
                is_caller = survey.is_device_only(function) and not names.isdisjoint(function.mentions)
                if function.name and (
                    is_caller or (function.name in names and survey.is_device_only(function))
                ):
                    found[path, function] = None
            if names == (names := {function.name for _, function in found}):
                break
        uses = collections.defaultdict[str, set[str]](set)
        for _, function in found:
            uses[function.name] |= function.mentions & names
        needed = reachable(
            {function.name for path, function in found if (path, function) in self._kernels}, uses
        )
        chain = [(path, function) for path, function in found if function.name in needed]
        return chain if edited in chain and all(f.arguments is not None for _, f in chain) else []

    def _edits(self) -> dict[str, list[Edit]]:
        copies = collections.defaultdict[Located, list[str]](list)
        uses = collections.defaultdict[Located, list[str]](list)
        for number, change in self._variants.items():
            for place, copy, use in self._copies(number, change):
                copies[place].append(copy)
                uses[place].append(use)
        edits = collections.defaultdict[str, list[Edit]](list)
        for path, function in {*copies, *self._kernels}:
            text = self._survey.own_files[path]

            def back_at(position: int, path: str = path, text: str = text) -> str:
                return f"\n#line {line_at(text, position)} {dumps(path, ensure_ascii=False)}\n"

            if own := copies[path, function]:
                edits[path].append((function.start, function.start, "".join(own) + back_at(function.start)))
            if (path, function) in self._kernels:
                statements = "".join(uses[path, function]) + back_at(function.end)
                body = f"{{ {OWN_HASH} (void)mutkern_own; {statements}}}"
                edits[path].append((function.body, function.end, body))
        return edits

    def _copies(self, number: int, change: Change) -> Iterator[tuple[Located, str, str]]:
        """Yields each function of the chain, its copy, and the statement that instantiates a kernel's."""
        chain = self._chains[change.path, change.function]
        names = re.compile(rf"\b({'|'.join({function.name for _, function in chain})})\b")
        for path, function in chain:
            text = self._survey.own_files[path]
            code, (start, end, new) = text[function.start : function.end], change.edit
            if (path, function) == (change.path, change.function):
                code = splice(code, [(start - function.start, end - function.start, new)])
            tag = f'\n#line {line_at(text, function.start)} "{TAG}{number}"\n'
            address = f"auto copy = &{_renamed(function.name, number)}{function.arguments}; (void)copy;"
            use = f"{tag}if constexpr ({_condition(self._survey, change.kernels)}) {{ {address} }}"
            copy = tag + names.sub(lambda match: _renamed(match[0], number), code)
            yield (path, function), copy, use if function.arguments else ""


def _renamed(name: str, number: int) -> str:
    return f"{name}_mutkern{number}"
