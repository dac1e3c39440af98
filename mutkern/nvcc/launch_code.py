"""Puts all mutants of a file's launch code into one text, behind a switch that is set at run time.

So the project's one build has them all, and such a mutant costs no build of its own. nvcc cannot compile
every body twice in one function. An unedited copy, the probe, tells that from a mutant's own error.
"""

import collections
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from mutkern.mutate.mutants import Mutant
from mutkern.mutate.rewrite import splice
from mutkern.mutate.tree import line_at
from mutkern.nvcc.functions import Function, functions_of
from mutkern.nvcc.wrapper import TAG

LANGUAGE = "cpp"
_DECLARATION = 'extern "C" int mutkern_chosen(const char*) __attribute__((weak));\n#line 1\n'


def probe_of(mutant: Mutant) -> str:
    """The name of its function's probe."""
    function = _function_of(mutant)
    return f"{mutant.file} {function.body}" if function else ""


def numbered(mutants: Sequence[Mutant]) -> dict[str, int]:
    """The setting of the switch for each mutant, by its id, and for each probe. 0 is the original."""
    groups = collections.defaultdict[str, list[str]](list)
    for mutant in (mutant for mutant in mutants if mutant.language == LANGUAGE and probe_of(mutant)):
        groups[probe_of(mutant)].append(mutant.id)
    names = (name for probe, ids in groups.items() for name in (probe, *ids))
    return {name: number for number, name in enumerate(names, 1)}


def switched_files(mutants: Sequence[Mutant], numbers: Mapping[str, int]) -> dict[Path, str]:
    groups = collections.defaultdict[tuple[Path, str], list[Mutant]](list)
    for mutant in (mutant for mutant in mutants if mutant.id in numbers):
        groups[mutant.original.folder / mutant.file, _text_of(mutant)].append(mutant)
    return {path: _switched(path, text, own, numbers) for (path, text), own in groups.items()}


def _text_of(mutant: Mutant) -> str:
    return dict(mutant.original.sources)[mutant.file]


def _function_of(mutant: Mutant) -> Function | None:
    return next((f for f in functions_of(_text_of(mutant)) if f.holds(*mutant.edit[:2])), None)


def _switched(path: Path, text: str, mutants: Sequence[Mutant], numbers: Mapping[str, int]) -> str:
    edits, name = [], json.dumps(str(path), ensure_ascii=False)
    for function in dict.fromkeys(filter(None, map(_function_of, mutants))):
        line, body = line_at(text, function.body), text[function.body : function.end]
        own = [mutant for mutant in mutants if _function_of(mutant) == function]
        bodies = {numbers[probe_of(own[0])]: body}
        for mutant in own:
            start, end, new = mutant.edit
            bodies[numbers[mutant.id]] = splice(body, [(start - function.body, end - function.body, new)])
        parts = [f'{{ const int mutkern_number = mutkern_chosen ? mutkern_chosen("{function.label}") : 0;']
        parts[0] += f" if (mutkern_number < {min(bodies)} || mutkern_number > {max(bodies)}) {body}"
        for number, edited in bodies.items():
            parts += [f"#ifndef MUTKERN_WITHOUT_{number}", f'#line {line} "{TAG}{number}"']
            parts += [f"else if (mutkern_number == {number}) {edited}", "#endif"]
        parts += [f"#line {line_at(text, function.end)} {name}", "else __builtin_trap(); }"]
        edits.append((function.body, function.end, "\n".join(parts)))
    return _DECLARATION + splice(text, edits)
