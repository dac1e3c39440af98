"""Comments that keep rules away from a line: `// mutkern: skip drop-barrier, late-* -- the reason`."""

import fnmatch
from collections.abc import Collection

from mutkern.mutate.tree import ParsedFile, ParseError, indent_at, line_at

_MARK = "mutkern:"


class SkipComments:
    """The skip comments of a file.

    A comment covers its own line. If it stands alone, it covers the next line that has code.
    """

    def __init__(self, source: ParsedFile) -> None:
        self._entries: list[tuple[int, list[str], str]] = []
        code = list(source.text)
        for start, end in source.comments:
            code[start:end] = (character if character == "\n" else " " for character in code[start:end])
        for start, end in source.comments:
            comment = source.text[start:end].removesuffix("*/").lstrip("#/* \t")
            if not comment.startswith(_MARK):
                continue
            command, _, reason = comment.removeprefix(_MARK).partition("--")
            verb, *globs = command.replace(",", " ").split() or [""]
            if verb != "skip" or not globs or not reason.strip():
                line = line_at(source.text, start)
                raise ParseError(f"line {line}: write `mutkern: skip RULE -- REASON`; RULE may be a glob")
            if indent_at(source.text, start) is not None:
                start = next((i for i in range(end, len(code)) if not code[i].isspace()), start)
            self._entries.append((line_at(source.text, start), globs, " ".join(reason.split())))

    def reason(self, rule: str, lines: Collection[int]) -> str:
        """The reason that a comment gives for skipping the rule on these lines, or an empty string."""
        for line, globs, reason in self._entries:
            if line in lines and any(fnmatch.fnmatchcase(rule, glob) for glob in globs):
                return reason
        return ""
