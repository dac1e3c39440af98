"""Puts all mutants of a file's launch code into one text, behind a switch that is set at run time.

So the project's one build has them all, and such a mutant costs no build of its own.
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


def numbered(mutants: Sequence[Mutant]) -> dict[str, int]:
    """The setting of the switch for each mutant of launch code, by its id. 0 is the original."""
    own = [mutant for mutant in mutants if mutant.language == LANGUAGE and _function_of(mutant)]
    return {mutant.id: number for number, mutant in enumerate(own, 1)}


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
    edits = []
    for function in dict.fromkeys(filter(None, map(_function_of, mutants))):
        line, body = line_at(text, function.body), text[function.body : function.end]
        switch = f'{{ const int mutkern_number = mutkern_chosen ? mutkern_chosen("{function.label}") : 0;'
        parts = [f"{switch} (void)mutkern_number;"]
        for mutant in (mutant for mutant in mutants if _function_of(mutant) == function):
            number, (start, end, new) = numbers[mutant.id], mutant.edit
            edited = splice(body, [(start - function.body, end - function.body, new)])
            parts += [f"#ifndef MUTKERN_WITHOUT_{number}", f'#line {line} "{TAG}{number}"']
            parts += [f"if (mutkern_number == {number}) {edited} else", "#endif"]
        parts += [f"#line {line} {json.dumps(str(path), ensure_ascii=False)}", f"{body} }}"]
        edits.append((function.body, function.end, "\n".join(parts)))
    return _DECLARATION + splice(text, edits)
