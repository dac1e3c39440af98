"""Finds CUDA source in Python strings, as it is written for CuPy or `load_inline`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from mutkern.mutate.tree import ParsedFile

_LITERAL = re.compile(r"""([rRfFuU]{0,2})('''|\"\"\")(.*)\2""", re.DOTALL)
_BRACES = re.compile(r"\{\{|\}\}|\{[^{};\n]*\}|[{}]")
_FIELD = re.compile(r"_mutkern_field(\d+)_")


def is_cuda(text: str) -> bool:
    return "__global__" in text or "__device__" in text


@dataclass(frozen=True)
class Embedded:
    """CUDA code in a string, with the Python text before and after it.

    In an f-string or a `format` template, each field is replaced by a name while the code is edited.
    """

    before: str
    code: str
    after: str
    fields: tuple[str, ...] | None = None

    def with_code(self, code: str) -> str:
        """Returns the whole Python file, with this code in the string."""
        if (fields := self.fields) is not None:
            code = _FIELD.sub(lambda match: fields[int(match[1])], code.replace("{", "{{").replace("}", "}}"))
        return self.before + code + self.after


def embedded_cuda(source: ParsedFile) -> Iterator[Embedded]:
    text = source.text
    for node in source.root.walk():
        is_docstring = node.parent is not None and node.parent.kind == "Expr"
        if node.kind in ("SimpleString", "FormattedString") and not is_docstring:
            match = _LITERAL.fullmatch(text, node.start, node.end)
            if match and is_cuda(match[3]):
                yield _decode(text[: match.start(3)], match[3], text[match.end(3) :])


def _decode(before: str, body: str, after: str) -> Embedded:
    braces = _BRACES.findall(body)
    if "{{" not in braces or {"{", "}"} & set(braces):
        return Embedded(before, body, after)
    fields = list(dict.fromkeys(brace for brace in braces if brace not in ("{{", "}}")))
    code = _BRACES.sub(lambda m: f"_mutkern_field{fields.index(m[0])}_" if m[0] in fields else m[0][0], body)
    return Embedded(before, code, after, tuple(fields))
