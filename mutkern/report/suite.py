"""Describes a generated suite, as the data of suite.json and as text. docs/suites.md lists the keys."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import convert
from tabulate import tabulate

from mutkern.files import Json
from mutkern.model import Reason, Status
from mutkern.report.advice import wrapped
from mutkern.report.schema import Entry, Silenced, Variant, to_json
from mutkern.report.text import device_line, number_table, silenced_line, sizes, titled_list
from mutkern.words import count, rate

if TYPE_CHECKING:
    from mutkern.audit.subject import Result
    from mutkern.suite.build import Scored

SCHEMA = 1
_MISTAKES = {
    Status.MISSED: "Missed in the audit",
    Status.FALSE_KILL: "False kills",
    Status.ERROR: "INCOMPLETE: could not judge",
}
_SCORES = {
    "fitted": "fitted faults, by the kill matrix",
    "held_out": "held-out lines",
    "hardest": "the hardest of those",
    "cheats": "cheats, which are not held out",
}


def describe_suite(problem: str, checker: str | None, scored: Scored, corpus: Path, is_scored: bool) -> Json:
    from mutkern.report.entries import describe_mutant, describe_result

    suite = scored.suite
    judged = [r for r in scored.held_out if r.mutant.id not in scored.delay_only]
    results = [*scored.held_out, *scored.cheats, *(r for _, own in scored.left_out.values() for r in own)]
    scores = {
        "held_out": _count(judged) | {"delay_only": len(scored.delay_only)},
        "hardest": _count(r for r in judged if r.mutant.id in scored.hardest),
        "cheats": _count(scored.cheats),
    }
    return {
        "problem": problem,
        "checker": checker,
        "complete": all(result.status is not Status.ERROR for result in results),
        "inputs": [
            {
                "recipe": i.case.to_json(),
                "limits": i.limits,
                "headroom": i.headroom,
                "purpose": i.purpose,
                "catches": i.catches,
            }
            for i in suite.inputs
        ],
        "optimal": suite.optimal,
        "candidates": suite.candidates,
        "fitted": {"faults": len(suite.fitted), "detected": len(suite.fitted) - len(suite.uncovered)},
        **(scores if is_scored else dict.fromkeys(scores)),
        "left_out": [
            {"file": original.path.relative_to(corpus).as_posix(), "inputs": len(blind.inputs), **_count(own)}
            for original, (blind, own) in scored.left_out.items()
        ],
        "uncovered": [to_json(describe_mutant(fault.mutant, corpus)) for fault in suite.uncovered],
        "mistakes": [
            to_json(describe_result(r, corpus)) | {"delay_only": r.mutant.id in scored.delay_only}
            for r in (*scored.held_out, *scored.cheats)
            if r.status in _MISTAKES
        ],
    }


def _count(results: Iterable[Result]) -> dict[str, int]:
    results, unscored = list(results), (Reason.ORIGINAL_REJECTED, Reason.ORIGINAL_NOT_CALLED)
    statuses = collections.Counter(result.status for result in results)
    return {
        "faults": statuses[Status.DETECTED] + statuses[Status.MISSED],
        "detected": statuses[Status.DETECTED],
        "controls": statuses[Status.ACCEPTED] + statuses[Status.FALSE_KILL],
        "false_kills": statuses[Status.FALSE_KILL],
        "skipped": sum(r.classified.reason in unscored and not r.mutant.benign for r in results),
    }


def totals(problems: Sequence[Json]) -> Json:
    """Adds up the scores of all problems. A score that no problem has is None."""
    parts = {key: [p[key] for p in problems if p[key]] for key in _SCORES}
    parts["left_out"] = [entry for problem in problems for entry in problem["left_out"]]
    sums = {key: _sum(scores) if scores else None for key, scores in parts.items()}
    return {"problems": len(problems), "inputs": sum(len(problem["inputs"]) for problem in problems), **sums}


def _sum(scores: Sequence[Json]) -> Json:
    return {key: sum(score[key] for score in scores) for key in scores[0] if key not in ("file", "inputs")}


def suite_summary(report: Json, corpus: Path, out: Path) -> str:
    problems, total = report["problems"], report["totals"]
    inputs = _one_problem(problems[0]) if len(problems) == 1 else _many_problems(problems, total)
    parts = [device_line(report["environment"]), inputs, _score_table(problems, total)]
    parts += [silenced_line(convert(report["silenced"], Silenced))] if "silenced" in report else []
    uncovered = convert([fault for problem in problems for fault in problem["uncovered"]], list[Variant])
    parts.append(titled_list("Fitted faults that it does not catch", uncovered, corpus))
    mistakes = convert([m for p in problems for m in p["mistakes"] if not m["delay_only"]], list[Entry])
    for status, title in _MISTAKES.items():
        chosen = [mistake for mistake in mistakes if mistake.status is status]
        parts.append(titled_list(title, chosen, corpus, with_reasons=status is Status.FALSE_KILL))
    files = [out / "checker.py"] * bool(total["inputs"]) + [out / "suite.json"]
    return "\n\n".join([*filter(None, parts), f"Wrote {' and '.join(map(str, files))}."])


def _score_table(problems: Sequence[Json], total: Json) -> str:
    scores, rows = {title: total[key] for key, title in _SCORES.items()}, []
    if len(problems) == 1:
        scores |= {f"{entry['file']} left out": entry for entry in problems[0]["left_out"]}
    else:
        scores["each implementation left out"] = total["left_out"]
    for title, s in scores.items():
        if s:
            controls = [s["controls"], s["false_kills"]] if s.get("controls") else ["", ""]
            rows.append([title, s["faults"], s["detected"], rate(s["detected"], s["faults"]), *controls])
    lines = [number_table(["", "faults", "detected", "rate", "controls", "false kills"], rows)]
    if delayed := (total["held_out"] or {}).get("delay_only"):
        lines.append(f"Beside these, {count(delayed, 'held-out fault')} showed only under injected delays.")
    for key, what in (("held_out", "The suite"), ("left_out", "A suite fitted without an implementation")):
        if skipped := (total[key] or {}).get("skipped"):
            lines.append(f"WARNING: {what} rejects a correct original, and skips {count(skipped, 'fault')}.")
    return "\n".join(lines)


def _one_problem(problem: Json) -> str:
    if not problem["inputs"]:
        return "No candidate input adds to what the checker detects."
    proof = "proved the best" if problem["optimal"] else "the best found in the time limit"
    lines = [f"{count(len(problem['inputs']), 'input')}, {proof} of {problem['candidates']} candidates:"]
    for number, entry in enumerate(problem["inputs"], 1):
        lines.append(wrapped(f"{number}. ", f"{sizes(entry['recipe']['dims'])}: {entry['purpose']}"))
    return "\n".join(lines)


def _many_problems(problems: Sequence[Json], total: Json) -> str:
    rows = []
    for problem in problems:
        proved = "yes" if problem["optimal"] else "no"
        score = "{detected} of {faults}".format(**problem["held_out"]) if problem["held_out"] else ""
        rows.append([problem["problem"], len(problem["inputs"]), proved, score])
    body = tabulate(rows, ["problem", "inputs", "proved best", "held-out faults detected"])
    return f"{body}\nOn average {total['inputs'] / total['problems']:.2f} inputs a problem."
