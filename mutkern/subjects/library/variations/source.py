"""A file of tests as text, with the means to edit it and to write the edits as a patch."""

import ast
import difflib
import io
import itertools
import os
import tokenize
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

Located = ast.expr | ast.stmt | ast.arg | ast.keyword
_BOM = "\ufeff"


class Edit(NamedTuple):
    """Replaces a span. Insertions at one place are made in the order of `rank`."""

    start: int
    end: int
    text: str
    rank: int = 0


class TestFile:
    """`text` has plain line ends and no byte order mark. A patch has those of the file."""

    def __init__(self, path: Path) -> None:
        data = path.read_bytes()
        self.path, self.name = path, Path(os.path.relpath(path)).as_posix()
        self.encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0].removesuffix("-sig")
        self._saved = io.StringIO(data.decode(self.encoding), newline="").readlines()
        self.text = self.plain(data)
        self.tree, self._lines = ast.parse(self.text), io.StringIO(self.text).readlines()
        self._starts = [0, *itertools.accumulate(map(len, self._lines))]

    def plain(self, data: bytes) -> str:
        text = io.StringIO(data.decode(self.encoding), newline=None).read().removeprefix(_BOM)
        return text if text.endswith("\n") else f"{text}\n"

    def span(self, node: Located) -> tuple[int, int]:
        return self._offset(node.lineno, node.col_offset), self._offset(node.end_lineno, node.end_col_offset)

    def _offset(self, line: int | None, column: int | None) -> int:
        assert line is not None
        return self._starts[line - 1] + len(self._lines[line - 1].encode()[:column].decode())

    def source(self, node: Located) -> str:
        return self.text[slice(*self.span(node))]

    def indent(self, node: Located) -> str:
        line = self._lines[node.lineno - 1]
        return line[: len(line) - len(line.lstrip())]

    def starts_line(self, node: Located) -> bool:
        return node.col_offset == len(self.indent(node))

    def replace(self, node: Located, text: str) -> Edit:
        return Edit(*self.span(node), text)

    def wrap(self, node: Located, before: str, after: str, layer: int = 0) -> list[Edit]:
        """Of two wrappers of one node, that with the higher `layer` is outside."""
        start, end = self.span(node)
        size = 4 * (end - start) + layer
        return [Edit(start, start, before, -size), Edit(end, end, after, size - 2**40)]

    def after(self, statement: ast.stmt, lines: Iterable[str], rank: int = 0) -> Edit:
        """Adds lines below a statement, at its indentation."""
        end, indent = self._starts[statement.end_lineno or 0], self.indent(statement)
        text = "".join(f"{indent}{line}\n" if line else "\n" for line in lines)
        return Edit(end, end, text, rank - 2**41)

    def edited(self, edits: Iterable[Edit], node: Located | None = None) -> str:
        """The text of the file, or of one node, with those of the edits that lie in it."""
        position, last = self.span(node) if node else (0, len(self.text))
        pieces = []
        for edit in sorted(edits, key=lambda edit: (edit.start, edit.end, edit.rank)):
            if position <= edit.start and edit.end <= last:
                pieces += [self.text[position : edit.start], edit.text]
                position = edit.end
        return "".join([*pieces, self.text[position:last]])

    def diff(self, text: str) -> str:
        """A patch that makes this text of the file, for `git apply` in the current folder."""
        lines, saved = io.StringIO(text).readlines(), list[str]()
        newline = "\r\n" if self._saved[0].endswith("\r\n") else "\n"
        matcher = difflib.SequenceMatcher(None, self._lines, lines, autojunk=False)
        for tag, first, last, start, end in matcher.get_opcodes():
            new = [line.replace("\n", newline) for line in lines[start:end]]
            saved += self._saved[first:last] if tag == "equal" else new
        saved[:-1] = [line if line.endswith("\n") else line + newline for line in saved[:-1]]
        hunks = difflib.unified_diff(self._saved, saved, f"a/{self.name}", f"b/{self.name}")
        return "".join(x if x.endswith("\n") else f"{x}\n\\ No newline at end of file\n" for x in hunks)


def number(value: float) -> str:
    """Writes a float as people write a tolerance."""
    digits, _, power = f"{value:.2e}".partition("e")
    return f"{value:.3g}" if value >= 0.1 or not value else f"{digits.rstrip('0').rstrip('.')}e{int(power)}"
