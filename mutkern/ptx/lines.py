"""Keeps a compiler's line information as pragmas, which survive every pass, unlike `.loc` and `.file`."""

import json
import re

# The file and line of an instruction, and then those of each call through which it was inlined.
Frames = tuple[tuple[str, int], ...]

_FILE = re.compile(r'^\s*\.file\s+(\d+)\s+"([^\n]*?)"', re.M)
_LOC = re.compile(
    r"^\s*\.loc\s+(\d+)\s+(\d+)\s+(\d+)(?:[^\n/]*inlined_at\s+(\d+)\s+(\d+)\s+(\d+))?[^\n]*", re.M
)
# Newer releases of LLVM count the lines of inline assembly as if they were lines of the source.
_ASSEMBLY = re.compile(r"// begin inline asm.*?// end inline asm", re.S)
_PRAGMA = '.pragma "lines '


def as_pragmas(ptx: str) -> str:
    """Replaces each `.loc`. Code from no single line keeps the line before it."""
    files, known = dict(_FILE.findall(ptx)), dict[tuple[str, ...], Frames]()

    def frame(file: str, line: str) -> Frames:
        return ((files[file], int(line)),) if file in files and int(line) else ()

    def pragma(match: re.Match[str]) -> str:
        own, call = match.group(1, 2, 3), match.group(4, 5, 6)
        known[own] = frames = frame(*own[:2]) + (known.get(call, frame(*call[:2])) if call[0] else ())
        return f'{_PRAGMA}{json.dumps(frames).encode().hex()}";' if frames else ""

    return _LOC.sub(pragma, _ASSEMBLY.sub(lambda match: _LOC.sub("", match[0]), ptx))


def frames_of(statement: str) -> Frames:
    """What a statement says about the instructions after it. That is nothing unless it is such a pragma."""
    if not statement.startswith(_PRAGMA):
        return ()
    return tuple((file, line) for file, line in json.loads(bytes.fromhex(statement[len(_PRAGMA) : -2])))
