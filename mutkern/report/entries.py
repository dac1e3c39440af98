"""Results as the plain data of a report. docs/report.md lists the keys."""

from __future__ import annotations

import functools
import os
import platform
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

import mutkern
from mutkern.audit.run import Original, Result
from mutkern.compile import versions
from mutkern.corpus.program import Program
from mutkern.device import Target
from mutkern.files import Json
from mutkern.library.baseline import Baseline
from mutkern.library.run import Verdict
from mutkern.mutate.mutants import Mutant
from mutkern.report import scores
from mutkern.report.coverage import describe_coverage
from mutkern.report.odds import odds
from mutkern.report.privacy import without_paths
from mutkern.report.reading import add_reason_codes
from mutkern.report.schema import Entry, Head, Report, to_json
from mutkern.witness.state import Classification


def assemble(head: Json, described: list[Json]) -> Report:
    """Builds a report from the plain data of this module."""
    add_reason_codes(typed := msgspec.convert(described, list[Entry]))
    return scores.assemble(msgspec.convert(head, Head), typed)


def environment(target: Target) -> Json:
    driver = {"cuda_driver": target.driver} if target.driver else {}
    return {
        "device": target.device,
        "simulated": target.device == "cpu",
        "hardware": target.hardware,
        "architecture": f"sm_{target.arch}",
        "versions": {
            "mutkern": mutkern.__version__,
            "python": platform.python_version(),
            **versions(),
            **driver,
        },
    }


def describe_mutant(mutant: Mutant, corpus: Path) -> Json:
    return {
        "id": mutant.id,
        "problem": mutant.problem,
        "file": _file(mutant.original.folder, mutant.file, corpus),
        "line": mutant.line,
        "language": mutant.language,
        "family": mutant.family,
        "rule": mutant.rule,
        "benign": mutant.benign,
        "diff": mutant.diff,
    }


def describe_classification(classified: Classification, corpus: Path) -> Json:
    judgement = classified.judgement
    entry = describe_mutant(classified.mutant, corpus) | {
        "status": classified.status,
        "reason": classified.reason or None,
        "witness": classified.witness and classified.witness.to_json(),
        "severity": judgement and judgement.severity,
        "symptom": judgement and judgement.symptom,
        "inputs_tried": classified.tried,
    }
    if classified.mutant.benign:
        entry |= {"held_out": not classified.mutant.calibrates, "changes_bits": classified.changes_bits}
    return entry


def describe_result(result: Result, corpus: Path, repeated: bool = False) -> Json:
    entry = describe_classification(result.classified, corpus) | {
        "status": result.status,
        "reason": without_paths(result.reason, corpus) or None,
        "how": result.how,
        "error": result.error,
        "repeats": to_json(odds(result.rejections, result.runs)) if repeated and result.runs else None,
    }
    if not result.classified.mutant.benign:
        cause = result.cause
        entry |= {"exposed": result.exposed, "cause": cause and cause.name}
        entry["explanation"] = cause and {
            "aspect": cause.aspect,
            "subject": cause.subject or None,
            "needs": cause.needs,
            "also": list(cause.also),
        }
    return entry


def describe_results(results: Iterable[Result], corpus: Path, repeated: bool) -> list[Json]:
    """Faults with the same witness share its description, which is most of an entry's size."""
    described, witnesses = [], dict[object, Json]()
    for result in results:
        described.append(entry := describe_result(result, corpus, repeated))
        entry["witness"] = witnesses.setdefault(result.classified.witness, entry["witness"])
    return described


def _describe_original(original: Original, corpus: Path) -> Json:
    runs = list(original.runs.values())
    rejections = sum(run.verdict.outcome == "rejected" for run in runs)
    return {
        "problem": original.problem.name,
        "file": original.program.path.relative_to(corpus).as_posix(),
        "status": "rejected" if rejections == len(runs) else "accepted",
        "runs": len(runs),
        "rejections": rejections,
        "inputs_vary": len({run.inputs for run in runs}) > 1,
        "error": runs[0].error,
    }


def describe_originals(originals: Sequence[Original], corpus: Path) -> Json:
    described = [_describe_original(original, corpus) for original in originals]
    return {"originals": described, "coverage": describe_coverage(originals)}


def describe_tests(baseline: Baseline) -> Json:
    return {
        "tests": {
            "collected": len(baseline.collected),
            "reaching": [test.name for test in baseline.tests],
            "skipped": baseline.skipped,
            "failing_elsewhere": baseline.failing,
            "calls": baseline.calls,
        },
        "unreached_kernels": [
            {"file": file, "line": line, "name": name} for file, line, name in baseline.unreached_kernels()
        ],
        "autotune": baseline.plan.choices,
    }


def describe_tested(result: Result, verdict: Verdict, root: Path) -> Json:
    return describe_result(result, root) | {"test": verdict.test, "tests_run": verdict.tests_run}


def describe_sources(originals: Iterable[Program], corpus: Path) -> dict[str, str]:
    return {_file(o.folder, name, corpus): text for o in originals for name, text in o.sources}


@functools.lru_cache(maxsize=1024)
def _file(folder: Path, name: str, corpus: Path) -> str:
    return os.path.relpath(folder / name, corpus)
