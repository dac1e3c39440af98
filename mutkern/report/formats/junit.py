"""JUnit XML: a test for each variant, which fails if the checker got it wrong."""

from __future__ import annotations

import collections
from xml.etree import ElementTree

from mutkern.files import Json
from mutkern.report import scores, text
from mutkern.words import printable

_ELEMENTS = {"detected": "", "accepted": "", "missed": "failure", "rejected": "failure", "error": "error"}


def render(report: Json) -> str:
    elements = _ELEMENTS | ({"undecided": "failure"} if "tests" in report else {})
    groups = collections.defaultdict(list)
    for entry in scores.entries_of(report):
        groups[f"{entry['problem']}.{entry['family']}"].append(
            (entry, elements.get(entry["status"], "skipped"))
        )
    root = ElementTree.Element(
        "testsuites", {"name": "mutkern"} | _counts([p for own in groups.values() for p in own])
    )
    for name, own in groups.items():
        suite = ElementTree.SubElement(root, "testsuite", {"name": printable(name)} | _counts(own))
        for entry, element in own:
            where = {
                "classname": name,
                "name": entry["id"],
                "file": text.path_of(report, entry),
                "line": entry["line"],
            }
            case = ElementTree.SubElement(suite, "testcase", {k: printable(str(v)) for k, v in where.items()})
            if element:
                outcome = ElementTree.SubElement(case, element, message=printable(text.outcome(entry)))
                outcome.text = None if element == "skipped" else printable(entry["diff"])
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _counts(cases: list[tuple[Json, str]]) -> dict[str, str]:
    found = collections.Counter(element for _, element in cases)
    counts = {
        "tests": len(cases),
        "failures": found["failure"],
        "errors": found["error"],
        "skipped": found["skipped"],
    }
    return {name: str(number) for name, number in counts.items()}
