"""Plain text for a terminal, made from the same data that the API returns."""

from __future__ import annotations

import collections
import os
import posixpath
from collections.abc import Sequence
from pathlib import Path

from tabulate import tabulate

from mutkern.files import Json
from mutkern.model import FAULTS
from mutkern.report import advice, scores
from mutkern.words import rate

_LONGEST_SIDE, _MOST_LISTED = 64, 1000


def one_line_diff(diff: str) -> str:
    """The words that changed, with one on each side."""
    lines = diff.splitlines()[2:]
    old, new = ([word for line in lines if line[:1] == sign for word in line[1:].split()] for sign in "-+")
    if not old or not new or old == new:
        return f"{'moved' if old == new else 'removed' if old else 'added'}: {_clip(old or new)}"
    head = max(0, _shared_start(old, new) - 1)
    tail = max(0, _shared_start(old[:head:-1], new[:head:-1]) - 1)
    return "  ->  ".join(_clip(words[head : len(words) - tail]) for words in (old, new))


def _shared_start(a: list[str], b: list[str]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _clip(words: list[str]) -> str:
    text = " ".join(words)
    return text if len(text) <= _LONGEST_SIDE else text[: _LONGEST_SIDE - 3] + "..."


def place(entry: Json, corpus: Path) -> str:
    """`file:line`, as a path from here if the corpus was given as a folder."""
    path = corpus / entry["file"]
    return f"{path if os.path.exists(path) else entry['file']}:{entry['line']}"  # noqa: PTH110, which never raises


def path_of(report: Json, entry: Json) -> str:
    """From the folder in which the audit ran, if the corpus lay in it."""
    return posixpath.normpath(posixpath.join((report["provenance"] or {}).get("folder") or "", entry["file"]))


def outcome(entry: Json) -> str:
    status = "false kill" if entry["status"] == "rejected" else entry["status"]
    cause, reason = entry.get("cause"), entry["reason"]
    return status + f" ({cause})" * bool(cause) + f": {reason}" * bool(reason)


def change(entry: Json) -> str:
    return "wraps the kernel" if entry["family"] == "cheat" else one_line_diff(entry["diff"])


def listing(entries: Sequence[Json], corpus: Path, note: str | None = None) -> str:
    rows = [[place(e, corpus), e["id"], (e[note] if note else None) or change(e)] for e in entries]
    if any(entry.get("cause") for entry in entries):
        rows = [[*row[:2], entry["cause"], row[2]] for row, entry in zip(rows, entries, strict=True)]
    return tabulate(rows, tablefmt="plain", disable_numparse=True)


def device_line(environment: Json) -> str:
    kind = "simulated, no GPU used" if environment["simulated"] else "GPU"
    return f"Device: {environment['hardware']}, {environment['architecture']} ({kind})"


def tally(entries: Sequence[Json]) -> str:
    counts = collections.Counter(entry["status"] for entry in entries)
    return ", ".join(f"{count} {status}" for status, count in sorted(counts.items())) or "none"


def outside_the_rates(mutants: Sequence[Json], controls: Sequence[Json]) -> str:
    return f"Mutants outside the rates: {tally(mutants)}.\nControls outside the rates: {tally(controls)}."


def family_table(report: Json) -> str:
    rows = [
        [
            family_label(report, name),
            *(counts["faults"], counts["detected"], rate(counts["detected"], counts["faults"])),
            *(counts["severe_faults"], rate(counts["severe_detected"], counts["severe_faults"])),
            *(counts["controls"], counts["false_kills"], rate(counts["false_kills"], counts["controls"])),
        ]
        for name, counts in scores.rows(report).items()
    ]
    headers = ["family", "faults", "detected", "rate", "severe", "rate", "controls", "false kills", "rate"]
    table = tabulate(rows, headers, colalign=["left", *["right"] * 8], disable_numparse=True)
    return table + footnote(report)


def family_label(report: Json, family: str) -> str:
    return family + "*" * (family == "sync" and report["environment"]["simulated"])


def footnote(report: Json) -> str:
    estimated = report["environment"]["simulated"] and "sync" in report["families"]
    notes = ["* An estimate: whether a race shows depends on timing, which is simulated."] * estimated
    if report.get("intervals"):
        ranges = (f"{name} {low:.0f}-{high:.0f}%" for name, (low, high) in report["intervals"].items())
        notes.append(f"95% intervals for the whole corpus: {', '.join(ranges)}.")
    return "".join(f"\n{note}" for note in notes)


def heading(report: Json) -> str:
    return "\n".join([device_line(report["environment"]), *caveats(report)])


def caveats(report: Json) -> list[str]:
    """What a reader must know before the rates."""
    settings, since = report["settings"], report.get("since")
    limits = [f"{key} {', '.join(settings[key])}" for key in ("family", "rule") if settings[key]]
    limits += [f"a sample of {settings['sample']} with seed {settings['seed']}"] if settings["sample"] else []
    limits += [f"lines changed since {settings['since']}"] if since and not since["everything"] else []
    limits += ["shard {}/{}".format(*settings["shard"])] if settings.get("shard") else []
    lines = [f"Only part of the corpus: {'; '.join(limits)}"] if limits else []
    if since and since["everything"]:
        lines.append(f"Every line is audited: {since['everything']} has changed since {settings['since']}.")
    if settings.get("preset"):
        lines.append(
            "A preset follows a protocol, on this corpus and at small sizes. It is not the upstream code."
        )
    return lines + [f"Assumed for {line}." for line in report["assumptions"]]


def audit_summary(report: Json, corpus: Path) -> str:
    mutants, excluded = report["mutants"], report["excluded_controls"]
    left_out = [mutant for mutant in mutants if mutant["status"] not in FAULTS]
    parts = [
        heading(report),
        family_table(report),
        outside_the_rates(left_out, excluded),
    ]
    parts += advice.warnings(report)
    parts += [
        part(report) for part in (advice.findings, advice.rare_rejections, advice.tolerance, advice.coverage)
    ]
    return "\n\n".join(filter(None, [*parts, *listings(report, corpus)]))


def sections(report: Json) -> dict[str, list[Json]]:
    """The entries that call for attention, by title."""
    mutants, excluded = report["mutants"], report["excluded_controls"]
    kinds = {
        "Missed faults": (mutants, "missed"),
        "Undecided survivors": (mutants if "tests" in report else [], "undecided"),
        "False kills": (report["controls"], "rejected"),
        "Controls that the judge found wrong; their rule or the judge has a bug": (excluded, "convicted"),
        "INCOMPLETE: could not judge": ([*mutants, *excluded], "error"),
    }
    found = {
        title: [e for e in entries if e["status"] == status] for title, (entries, status) in kinds.items()
    }
    return {title: chosen for title, chosen in found.items() if chosen}


def listings(report: Json, corpus: Path) -> list[str]:
    parts = []
    for title, chosen in sections(report).items():
        rows = listing(chosen[:_MOST_LISTED], corpus, "reason" if chosen[0]["status"] == "error" else None)
        rest = f"\nThe report has the other {len(chosen) - _MOST_LISTED}." * (len(chosen) > _MOST_LISTED)
        parts.append(f"{title} ({len(chosen)}):\n{rows}{rest}")
    return parts


def witness_summary(result: Json, corpus: Path) -> str:
    entries = result["mutants"]
    controls = [entry for entry in entries if entry["status"] in ("control", "convicted")]
    held_out = [control for control in controls if control["held_out"]]
    parts = [
        device_line(result["environment"]),
        f"Mutants: {tally([entry for entry in entries if not entry['benign']])}.\n"
        f"Benign variants: {tally([entry for entry in entries if entry['benign']])}.\n"
        f"Of {len(held_out)} controls held out of the noise estimate, "
        f"{sum(control['status'] == 'convicted' for control in held_out)} were judged wrong.",
    ]
    for title, status, note in (
        ("Judged wrong", "convicted", None),
        ("INCOMPLETE: could not judge", "error", "reason"),
    ):
        if chosen := [entry for entry in entries if entry["status"] == status]:
            parts.append(f"{title}:\n{listing(chosen, corpus, note)}")
    return "\n\n".join(parts)


def _sizes(recipe: Json) -> str:
    return " ".join(f"{name}={size}" for name, size in recipe["dims"].items())


def recipe_lines(recipe: Json) -> str:
    lines = [_sizes(recipe)]
    lines[0] += f", seed {recipe['seed']}, {recipe['schedule']} schedule"
    if poison := recipe.get("poison"):
        lines[0] += f", {poison} values in unused memory"
    if calls := recipe.get("earlier_calls"):
        lines[0] += f", after {calls} {'call' if calls == 1 else 'calls'} on {recipe.get('history')} inputs"
    lines += [
        f"{name}: " + ", ".join(f"{k}={v}" for k, v in fill.items())
        for name, fill in recipe["tensors"].items()
    ]
    lines.append(
        f"{'any other' if recipe['tensors'] else 'every'} tensor: uniform over its legal values, contiguous"
    )
    return "\n".join(f"  {line}" for line in lines)


def mutant_page(entry: Json, corpus: Path) -> str:
    kind = "control" if entry["benign"] else "mutant"
    head = f"{entry['id']}  {place(entry, corpus)}  ({entry['family']} {kind}, {entry['language']})"
    parts = [f"{head}\n{entry['summary']}", entry["diff"].rstrip()]
    parts += [f"Stored witness:\n{recipe_lines(recipe)}" for recipe in entry.get("witnesses", ())]
    return "\n\n".join(parts)


def replay_page(result: Json, corpus: Path) -> str:
    rows = [
        [o["name"], o["index"], o["expected"], o["actual"], o["error"], o["noise"]] for o in result["outputs"]
    ]
    headers = ["output", "worst element", "expected", "actual", "relative error", "noise"]
    table = (
        [tabulate(rows, headers, floatfmt=["", "", ".9g", ".9g", ".1e", ".1e"], missingval="-")]
        if rows
        else []
    )
    verdict = (
        f"Wrong ({result['symptom']}): {result['detail']}" if result["symptom"] else "Not wrong on this input"
    )
    stored = result["stored_input"]
    origin = "" if stored == result["input"] else f", shrunk from {_sizes(stored)}"
    setting = f"{device_line(result['environment'])}\nInput{origin}:\n{recipe_lines(result['input'])}"
    inputs = [[x["name"], x["shape"], x["strides"], x["least"], x["most"]] for x in result["inputs"]]
    table.insert(0, tabulate(inputs, ["input", "shape", "strides", "least", "most"], floatfmt=".4g"))
    return "\n\n".join([mutant_page(result, corpus), setting, *table, f"{verdict}."])


def detection(counts: collections.Counter[str]) -> str:
    """For a library it is a range, whose lower end takes every undecided survivor for a miss."""
    low, high = (rate(counts["detected"], counts["faults"] + more) for more in (counts["undecided"], 0))
    return low if high in (low, "-") else f"{low} to {high}"


def headline(report: Json) -> str:
    own = scores.total(report)
    found = f"Detected {own['detected']} of {own['faults']} faults"
    if "tests" in report:
        missed = own["faults"] - own["detected"]
        found = f"Detected {own['detected']}, missed {missed} and left {own['undecided']} undecided"
    return f"{found} ({detection(own)}); rejected {own['false_kills']} of {own['controls']} controls."


def doctor_page(result: Json) -> str:
    rows = [["no GPU", result["no_gpu"]]] if result["no_gpu"] else []
    rows += [
        *map(list, result["environment"]["versions"].items()),
        ["cache", result["cache"]],
        ["workers", result["workers"]],
    ]
    rows += [[f"{name} kernel", f"FAILED: {why}" if why else "ok"] for name, why in result["checks"].items()]
    return f"{device_line(result['environment'])}\n{tabulate(rows, tablefmt='plain', disable_numparse=True)}"
