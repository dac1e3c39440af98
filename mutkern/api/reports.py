"""What can be done with reports once they exist. None of it runs a kernel, or imports torch."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from mutkern.errors import MutkernError
from mutkern.files import Json, PathLike, as_list
from mutkern.report import gate, output
from mutkern.report.comparison import compare
from mutkern.report.merge import merge, whole_command
from mutkern.report.reading import folder_of, read_report
from mutkern.report.regressions import Remark, regressions


def merge_shards(folders: Iterable[PathLike], out: PathLike | None = None) -> Json:
    """The report or comparison of the whole audit. It is written to `out` if that is given."""
    shards = [(name, read_report(name)) for name in as_list(folders)]
    if not shards:
        raise MutkernError("there are no shards to merge")
    if out is not None and Path(out).resolve() in {folder_of(name).resolve() for name, _ in shards}:
        raise MutkernError(f"{out} holds one of the shards, which would be lost. Choose another --out")
    lineups = [[checker["name"] for checker in shard.get("checkers", ())] for _, shard in shards]
    if other := next(
        (name for (name, _), own in zip(shards, lineups, strict=True) if own != lineups[0]), None
    ):
        raise MutkernError(
            f"{shards[0][0]} and {other} are not shards of one audit: they differ in the checkers"
        )
    if not lineups[0]:
        output.save(report := merge(shards), out)
        return report
    first, reports = shards[0][1], {}
    for checker in lineups[0]:
        if Path(checker).name != checker or checker == "..":
            raise MutkernError(f"{shards[0][0]}: it is damaged: {checker!r} is not the name of a folder")
        places = [str(folder_of(name) / checker) for name, _ in shards]
        reports[checker] = merge([(place, read_report(place)) for place in places])
    seconds = {checker["name"]: checker["seconds"] for checker in first["checkers"]}
    output.save(
        comparison := compare(reports, first["unusable"], seconds, whole_command(first)), out, reports
    )
    return comparison


def write_report(report: PathLike | Json, out: PathLike, formats: str | Iterable[str] = "html") -> list[str]:
    """Writes a report or a comparison, given as data or by its file, in other formats. Returns the files."""
    return [str(path) for path in output.write(read_report(report), Path(out), as_list(formats))]


def check_gate(
    report: PathLike | Json,
    *,
    min_detection: gate.Thresholds = None,
    max_false_kills: gate.Thresholds = None,
    baseline: PathLike | Json | None = None,
) -> Json:
    """Whether it `passed`, with its `failures` and `notices`. A threshold is a percentage, or a dict."""
    report = read_report(report)
    limits = (
        gate.by_family("min_detection", min_detection),
        gate.by_family("max_false_kills", max_false_kills),
    )
    remarks = [] if report["complete"] else [Remark(True, "the run is incomplete")]
    if any(limits):
        for own in report.get("checkers", [{}]):
            found = (*gate.shortfalls(report | own, *limits), *gate.evasions(report | own))
            remarks += [Remark(fails, f"{own['name']}: {text}" if own else text) for fails, text in found]
        remarks += [Remark(True, f"{name}: {reason}") for name, reason in report.get("unusable", {}).items()]
    if baseline is not None:
        if "checkers" in (earlier := read_report(baseline)) or "checkers" in report:
            raise MutkernError("a baseline is one checker's report.json, and is for an audit of one checker")
        remarks += regressions(report, earlier)
    failures, notices = (
        [{"text": r.text, "id": r.id} for r in remarks if r.fails == fails] for fails in (True, False)
    )
    return {"passed": not failures, "failures": failures, "notices": notices}
