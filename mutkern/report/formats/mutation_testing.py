"""The JSON of mutation-testing-report-schema, which Stryker's viewer and dashboard read.

The viewer's score is the detection rate, or its lower end if it is a range. The format cannot hold controls.
"""

import json
import re

from mutkern.errors import MutkernError
from mutkern.files import Json
from mutkern.model import Rejection, Status
from mutkern.mutate.rewrite import narrowest_edit
from mutkern.report import text
from mutkern.report.schema import Entry, Report

_STATUSES = {
    Status.DETECTED: "Killed",
    Status.MISSED: "Survived",
    Status.UNVIABLE: "CompileError",
    Status.ERROR: "RuntimeError",
}
_HUNK = re.compile(r"^@@ -(\d{1,9})(?:,(\d{1,9}))? .*\n((?:[-+].*\n)*)", re.MULTILINE)


def render(report: Report) -> str:
    files: Json = {}
    for mutant in report.mutants:
        if (source := report.sources.get(mutant.file)) is None:
            raise MutkernError(f"this format needs the text of {mutant.file}, which the report lacks")
        language = "python" if mutant.file.endswith(".py") else "cuda"
        empty = {"language": language, "source": source, "mutants": []}
        file = files.setdefault(text.path_of(report, mutant), empty)
        described = {"id": mutant.id, "mutatorName": mutant.rule, "status": _status(mutant, report)}
        described |= {"description": mutant.family, "statusReason": text.outcome(mutant)}
        file["mutants"].append(described | _edit(mutant, source.split("\n")))
    framework = {"name": "mutkern", "version": report.environment.versions.get("mutkern", "")}
    head = {"schemaVersion": "2", "thresholds": {"high": 95, "low": 80}, "framework": framework}
    return json.dumps(head | {"files": files}) + "\n"


def _status(mutant: Entry, report: Report) -> str:
    if report.counts_undecided and mutant.status is Status.UNDECIDED:
        return "Survived" if mutant.tests_run else "NoCoverage"
    status = _STATUSES.get(mutant.status, "Ignored")
    return "Timeout" if mutant.status is Status.DETECTED and mutant.how is Rejection.HANG else status


def _edit(mutant: Entry, lines: list[str]) -> Json:
    """Finds the shortest part of the source that the diff replaces. A cheat gets its function's line."""
    hunks = _HUNK.findall(mutant.diff)
    if mutant.family == "cheat" or not hunks:
        start, stop = ({"line": line, "column": 1} for line in (mutant.line, mutant.line + 1))
        return {"location": {"start": start, "end": stop}}
    edited = lines[:]
    for first, size, body in reversed(hunks):
        index = int(first) - (size != "0")  # a hunk that only inserts names the line before it
        edited[index : index + int(size or 1)] = [line[1:] for line in body.split("\n") if line[:1] == "+"]
    before, after = "\n".join(lines), "\n".join(edited)
    head, end, _ = narrowest_edit(before, after)
    tail = len(before) - end
    # Widen the edit to whole words, and never leave it empty, so that a viewer has something to underline.
    while head and re.match(r"\S", before[head - 1]):
        head -= 1
    while tail and (re.match(r"\S", before[-tail]) or head + tail == len(before)):
        tail -= 1
    location = {"start": _position(before, head), "end": _position(before, len(before) - tail)}
    return {"location": location, "replacement": after[head : len(after) - tail]}


def _position(source: str, offset: int) -> Json:
    """Turns an offset into a line and a column. The viewer counts columns in UTF-16, as JavaScript does."""
    start = source[source.rfind("\n", 0, offset) + 1 : offset]
    column = len(start.encode("utf-16-le", "replace")) // 2 + 1
    return {"line": source.count("\n", 0, offset) + 1, "column": column}
