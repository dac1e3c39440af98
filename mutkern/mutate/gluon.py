"""Lets the rules for Triton edit Gluon, whose `gl.load` is their `tl.load`."""

import re

from mutkern.mutate.rewrite import narrowest_edit

_MODULE = re.compile(r"(?<![\w.])(gl|ttgl)\.")
_TRITON = re.compile(r"(?<![\w.])tl\.")
_ONLY_IN_TRITON = re.compile(r"\btl\.(cumsum|debug_barrier|dot|range|sigmoid|trans)\b")
_RENAMED = "tl ."  # the space tells it from a `tl.` that the file or a rule wrote


def as_triton(text: str) -> str | None:
    """A Gluon file with Triton's name for the language, or None for any other file."""
    if "gluon" not in text or _RENAMED in text or not (first := _MODULE.search(text)):
        return None
    return _MODULE.sub(lambda name: _RENAMED if name[0] == first[0] else name[0], text)


def as_gluon(original: str, parsed: str, edited: str) -> str:
    """Turns an edit of `parsed`, which is the original or its `as_triton`, into an edit of the original.

    Returns the original if the edit needs a function that Gluon lacks.
    """
    module = next(_MODULE.finditer(original))[0]
    start, end, new = narrowest_edit(parsed, edited)
    head, tail = edited.rfind("\n", 0, start) + 1, f"{edited}\n".find("\n", start + len(new))
    lines, decorators = edited[head:tail], re.findall(r"@([\w.]*)jit\b", parsed[:head])
    replaced = parsed[head : f"{parsed}\n".find("\n", end)]
    if decorators and "triton" not in decorators[-1] and not _TRITON.search(replaced):
        if _ONLY_IN_TRITON.search(lines):
            return original
        lines = _TRITON.sub(module, lines)
    return f"{edited[:head]}{lines}{edited[tail:]}".replace(_RENAMED, module)
