"""Results as plain data: what report.json holds and the Python API returns. docs/report.md lists the keys."""

from __future__ import annotations

import collections
import json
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
        "file": (mutant.program.folder / mutant.file).relative_to(corpus).as_posix(),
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


def audit_report(
    corpus: Path, target: Target, settings: Json, originals: Sequence[Original], results: Sequence[Result]
) -> Json:
    entries = [
        describe_standing(r.standing, corpus) | {"status": r.status, "reason": r.reason or None, "how": r.how}
        for r in results
    ]
    mutants = [entry | {"cause": None} for entry in entries if not entry["benign"]]
    controls = [entry for entry in entries if entry["status"] in ("accepted", "rejected")]
    scored = {control["id"] for control in controls}
    families = [family for family in FAMILIES if any(entry["family"] == family for entry in entries)]
    return {
        "schema": SCHEMA,
        "complete": all(entry["status"] != "error" for entry in entries),
        "environment": environment(target),
        "settings": settings,
        "families": {family: _count([e for e in entries if e["family"] == family]) for family in families},
        "originals": [
            {
                "problem": original.problem,
                "file": original.program.path.relative_to(corpus).as_posix(),
                "status": original.verdict.outcome,
            }
            for original in originals
        ],
        "mutants": mutants,
        "controls": controls,
        "excluded_controls": [entry for entry in entries if entry["benign"] and entry["id"] not in scored],
    }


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


def write_report(report: Json, folder: Path) -> None:
    write_atomically(folder / "report.json", (json.dumps(report, indent=1, allow_nan=False) + "\n").encode())
