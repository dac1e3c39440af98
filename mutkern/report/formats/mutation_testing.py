"""The JSON of mutation-testing-report-schema, which Stryker's viewer and dashboard read.

Its score is then the detection rate, or a library's lower end. It has no place for controls.
"""

from __future__ import annotations

import json
import re

from mutkern.errors import MutkernError
from mutkern.files import Json
from mutkern.mutate.rewrite import narrowest_edit
from mutkern.report import text

_STATUSES = {"detected": "Killed", "missed": "Survived", "unviable": "CompileError", "error": "RuntimeError"}
_HUNK = re.compile(r"^@@ -(\d{1,9})(?:,(\d{1,9}))? .*\n((?:[-+].*\n)*)", re.MULTILINE)


def render(report: Json) -> str:
    files: Json = {}
    for mutant in report["mutants"]:
        if (source := report["sources"].get(mutant["file"])) is None:
            raise MutkernError(f"this format needs the text of {mutant['file']}, which the report lacks")
        language = "python" if mutant["file"].endswith(".py") else "cuda"
        file = files.setdefault(
            text.path_of(report, mutant), {"language": language, "source": source, "mutants": []}
        )
        described = {
            "id": mutant["id"],
            "mutatorName": mutant["rule"],
            "status": _status(mutant, "tests" in report),
        }
        described |= {"description": mutant["family"], "statusReason": text.outcome(mutant)}
        file["mutants"].append(described | _edit(mutant, source.split("\n")))
    framework = {"name": "mutkern", "version": report["environment"]["versions"].get("mutkern", "")}
    head = {"schemaVersion": "2", "thresholds": {"high": 95, "low": 80}, "framework": framework}
    return json.dumps(head | {"files": files}) + "\n"


def _status(mutant: Json, is_library: bool) -> str:
    if is_library and mutant["status"] == "undecided":
        return "Survived" if mutant.get("tests_run") else "NoCoverage"
    return "Timeout" if mutant["how"] == "hang" else _STATUSES.get(mutant["status"], "Ignored")


def _edit(mutant: Json, lines: list[str]) -> Json:
    """The least stretch of the source that the diff replaces. A cheat has only its function's line."""
    hunks = [
        (
            int(first) - (size != "0"),
            int(size or 1),
            [line[1:] for line in body.split("\n") if line[:1] == "+"],
        )
        for first, size, body in _HUNK.findall(mutant["diff"])
    ]
    if mutant["family"] == "cheat" or not hunks:
        return {
            "location": {
                "start": {"line": mutant["line"], "column": 1},
                "end": {"line": mutant["line"] + 1, "column": 1},
            }
        }
    edited = lines[:]
    for start, size, new in reversed(hunks):
        edited[start : start + size] = new
    before, after = "\n".join(lines), "\n".join(edited)
    head, end, _ = narrowest_edit(before, after)
    tail = len(before) - end
    # Whole words, and never nothing, so that a viewer has something to underline.
    while head and re.match(r"\S", before[head - 1]):
        head -= 1
    while tail and (re.match(r"\S", before[-tail]) or head + tail == len(before)):
        tail -= 1
    location = {"start": _position(before, head), "end": _position(before, len(before) - tail)}
    return {"location": location, "replacement": after[head : len(after) - tail]}


def _position(source: str, offset: int) -> Json:
    """The viewer counts columns as JavaScript does, in UTF-16."""
    start = source[source.rfind("\n", 0, offset) + 1 : offset]
    return {
        "line": source.count("\n", 0, offset) + 1,
        "column": len(start.encode("utf-16-le", "replace")) // 2 + 1,
    }
