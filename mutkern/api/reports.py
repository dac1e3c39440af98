"""The public functions that work on existing reports. None of them runs a kernel or imports torch."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from mutkern.errors import MutkernError
from mutkern.files import Json, PathLike, as_list
from mutkern.report import earlier, output
from mutkern.report.comparison import compare
from mutkern.report.gate import Gate, Thresholds, by_family
from mutkern.report.merge import merge, whole_command
from mutkern.report.reading import folder_of, read_report
from mutkern.report.schema import Comparison, Report, to_json
from mutkern.report.verification_shards import is_verification, merge_verifications


def merge_shards(folders: Iterable[PathLike], out: PathLike | None = None) -> Json:
    """Joins the shards of one audit or `verify`. Returns the whole, and writes it to `out` if given."""
    names = as_list(folders)
    homes = {folder_of(name).resolve() for name in names if Path(name).exists()}
    if out is not None and Path(out).resolve() in homes:
        raise MutkernError(f"{out} holds one of the shards, which would be lost. Choose another --out")
    if any(map(is_verification, names)):
        return to_json(merge_verifications(names, None if out is None else Path(out)))
    if out is not None:
        earlier.supersede(Path(out))
    if not (shards := [(name, read_report(name)) for name in names]):
        raise MutkernError("there are no shards to merge")
    (first_name, first), *others = shards
    for name, shard in others:
        if _checker_names(shard) != _checker_names(first):
            raise MutkernError(
                f"{first_name} and {name} are not shards of one audit: they differ in the checkers"
            )
    if isinstance(first, Report):
        output.save(report := _merge_reports(shards), out)
        return to_json(report)
    reports = {}
    for checker in _checker_names(first):
        if Path(checker).name != checker or checker == "..":
            raise MutkernError(f"{first_name}: it is damaged: {checker!r} is not the name of a folder")
        places = [str(folder_of(name) / checker) for name, _ in shards]
        reports[checker] = _merge_reports([(place, read_report(place)) for place in places])
    seconds = {checker.name: checker.seconds for checker in first.checkers}
    comparison = compare(reports, first.unusable, seconds, whole_command(first))
    output.save(comparison, out, reports)
    return to_json(comparison)


def _checker_names(shard: Report | Comparison) -> list[str]:
    return [checker.name for checker in shard.checkers] if isinstance(shard, Comparison) else []


def _merge_reports(shards: Sequence[tuple[str, Report | Comparison]]) -> Report:
    reports = []
    for name, shard in shards:
        if isinstance(shard, Comparison):
            raise MutkernError(f"{name}: this is a comparison, where the report of one checker should be")
        reports.append((name, shard))
    return merge(reports)


def write_report(report: PathLike | Json, out: PathLike, formats: str | Iterable[str] = "html") -> list[str]:
    """Writes a report or a comparison, given as a dict or a path, in other formats. Returns the files."""
    return [str(path) for path in output.write(read_report(report), Path(out), as_list(formats))]


def check_gate(
    report: PathLike | Json,
    *,
    min_detection: Thresholds = None,
    max_false_kills: Thresholds = None,
    baseline: PathLike | Json | None = None,
    allow_new_silences: bool = False,
) -> Json:
    """Checks a report against thresholds and a baseline. Returns `passed`, `failures` and `notices`.

    A threshold is a percentage, or a dict that maps families (or "all") to percentages.
    """
    current = read_report(report)
    thresholds = by_family("min_detection", min_detection), by_family("max_false_kills", max_false_kills)
    before = None if baseline is None else read_report(baseline, may_be_earlier=True)
    result = Gate(*thresholds, before, allow_new_silences).check(current)
    return {
        "passed": not result.failures,
        "failures": [{"text": remark.text, "id": remark.id} for remark in result.failures],
        "notices": [{"text": remark.text, "id": remark.id} for remark in result.notices],
    }
