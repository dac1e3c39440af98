"""Results as plain data: what report.json holds and the Python API returns. docs/report.md lists the keys."""

from __future__ import annotations

import collections
import json
import os
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import mutkern
from mutkern.audit.run import Original, Result
from mutkern.compile import versions
from mutkern.device import Target
from mutkern.files import write_atomically
from mutkern.mutate.mutants import Mutant
from mutkern.mutate.rule import FAMILIES
from mutkern.report.coverage import describe_coverage
from mutkern.report.findings import findings
from mutkern.report.odds import odds
from mutkern.report.tolerance import curve
from mutkern.witness.measure import SEVERE
from mutkern.witness.survey import Standing

SCHEMA = 1
Json = dict[str, Any]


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
        "file": os.path.relpath(mutant.program.folder / mutant.file, corpus),
        "line": mutant.line,
        "language": mutant.language,
        "family": mutant.family,
        "rule": mutant.rule,
        "benign": mutant.benign,
        "diff": mutant.diff,
    }


def describe_standing(standing: Standing, corpus: Path) -> Json:
    ruling = standing.ruling
    entry = describe_mutant(standing.mutant, corpus) | {
        "status": standing.status,
        "reason": standing.reason or None,
        "witness": standing.witness and standing.witness.to_json(),
        "severity": ruling and ruling.severity,
        "symptom": ruling and ruling.symptom,
        "inputs_tried": standing.tried,
    }
    if standing.mutant.benign:
        entry |= {"held_out": not standing.mutant.calibrates, "changes_bits": standing.changes_bits}
    return entry


def describe_result(result: Result, corpus: Path, repeated: bool = False) -> Json:
    entry = describe_standing(result.standing, corpus) | {
        "status": result.status,
        "reason": result.reason or None,
        "how": result.how,
        "error": result.evidence.error,
        "repeats": odds(result.rejections, result.runs) if repeated and result.runs else None,
    }
    if not result.standing.mutant.benign:
        cause, exposure = result.cause, result.evidence.exposure
        entry |= {"exposed": exposure and exposure.symptom, "cause": cause and cause.name}
        entry["explanation"] = cause and {
            "aspect": cause.aspect,
            "subject": cause.subject or None,
            "needs": cause.needs,
            "also": list(cause.also),
        }
    return entry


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
        "error": runs[0].evidence.error,
    }


def audit_report(
    corpus: Path,
    target: Target,
    settings: Json,
    assumptions: list[str],
    originals: Sequence[Original],
    results: Sequence[Result],
) -> Json:
    entries = [describe_result(result, corpus, settings["repeats"] > 1) for result in results]
    mutants = [entry for entry in entries if not entry["benign"]]
    faults = [entry for entry in mutants if entry["status"] in ("detected", "missed")]
    controls = [entry for entry in entries if entry["status"] in ("accepted", "rejected")]
    scored = {control["id"] for control in controls}
    baseline, coverage = [_describe_original(o, corpus) for o in originals], describe_coverage(originals)
    tolerance = curve(baseline, faults, controls) if settings["explain"] and originals else None
    return {
        "schema": SCHEMA,
        "complete": all(entry["status"] != "error" for entry in entries),
        "environment": environment(target),
        "settings": settings,
        "assumptions": assumptions,
        "families": count_families(entries),
        "findings": findings(faults, coverage, tolerance["windows"]) if tolerance else [],
        "coverage": coverage,
        "tolerance": tolerance,
        "originals": baseline,
        "mutants": mutants,
        "controls": controls,
        "excluded_controls": [entry for entry in entries if entry["benign"] and entry["id"] not in scored],
    }


def count_families(entries: Sequence[Mapping[str, Any]]) -> dict[str, dict[str, int]]:
    groups = {family: [entry for entry in entries if entry["family"] == family] for family in FAMILIES}
    return {family: _count(own) for family, own in groups.items() if own}


def _count(entries: Sequence[Mapping[str, Any]]) -> dict[str, int]:
    every = collections.Counter(entry["status"] for entry in entries)
    severe = collections.Counter(entry["status"] for entry in entries if (entry["severity"] or 0) > SEVERE)
    return {
        "faults": every["detected"] + every["missed"],
        "detected": every["detected"],
        "severe_faults": severe["detected"] + severe["missed"],
        "severe_detected": severe["detected"],
        "controls": every["accepted"] + every["rejected"],
        "false_kills": every["rejected"],
    }


def write_json(data: Json, path: Path) -> None:
    write_atomically(path, (json.dumps(data, indent=1, allow_nan=False) + "\n").encode())
