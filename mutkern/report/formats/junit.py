"""JUnit XML: a test for each variant, which fails if the checker got it wrong."""

import collections
from xml.etree import ElementTree

from mutkern.model import Status
from mutkern.report import text
from mutkern.report.schema import Entry, Report
from mutkern.words import printable

# The child element of a test case, for each status. A pass has none, and other statuses are skipped.
_ELEMENTS = {
    **dict.fromkeys((Status.DETECTED, Status.ACCEPTED), ""),
    **dict.fromkeys((Status.MISSED, Status.FALSE_KILL), "failure"),
    Status.ERROR: "error",
}


def render(report: Report) -> str:
    elements = _ELEMENTS | ({Status.UNDECIDED: "failure"} if report.counts_undecided else {})
    cases = [(entry, elements.get(entry.status, "skipped")) for entry in report.entries]
    suites = collections.defaultdict(list)
    for entry, element in cases:
        suites[f"{entry.problem}.{entry.family}"].append((entry, element))
    root = ElementTree.Element("testsuites", _attributes("mutkern", cases))
    for name, members in suites.items():
        suite = ElementTree.SubElement(root, "testsuite", _attributes(name, members))
        for entry, element in members:
            file = text.path_of(report, entry)
            where = {"classname": name, "name": entry.id, "file": file, "line": entry.line}
            case = ElementTree.SubElement(suite, "testcase", {k: printable(str(v)) for k, v in where.items()})
            if element:
                outcome = ElementTree.SubElement(case, element, message=printable(text.outcome(entry)))
                outcome.text = None if element == "skipped" else printable(entry.diff)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _attributes(name: str, cases: list[tuple[Entry, str]]) -> dict[str, str]:
    found = collections.Counter(element for _, element in cases)
    counts = {"failures": found["failure"], "errors": found["error"], "skipped": found["skipped"]}
    return {"name": printable(name), "tests": str(len(cases))} | {key: str(n) for key, n in counts.items()}
