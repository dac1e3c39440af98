"""The parts of an audit's text that say why the checker scored as it did."""

from __future__ import annotations

import textwrap

from tabulate import tabulate

from mutkern.files import Json
from mutkern.model import FAULTS, UNBOUNDED
from mutkern.words import count, listed, rate

_MOST_FINDINGS, _MOST_ROWS, _MOST_PROBLEMS = 12, 20, 3
_WIDTH = 110


def findings(report: Json, with_unexplained: bool = True) -> str:
    shown, rest = report["findings"][:_MOST_FINDINGS], report["findings"][_MOST_FINDINGS:]
    lines = []
    for number, finding in enumerate(shown, 1):
        place = f"{finding['problem']}, " if finding["problem"] and len(report["coverage"]) > 1 else ""
        lines.append(_wrapped(f"{number:2}. ", f"[{place}{finding['cause']}] {finding['text']}"))
        lines.append(_wrapped("    ", f"Remedy: {finding['remedy']}"))
    if rest:
        faults = count(sum(finding["faults"] for finding in rest), "fault")
        lines.append(f"    The report has {count(len(rest), 'smaller finding')}, with {faults}.")
    unexplained = sum(mutant["status"] == "missed" and not mutant["cause"] for mutant in report["mutants"])
    if unexplained and with_unexplained and report["settings"]["explain"]:
        lines.append(
            f"    No cause was found for {count(unexplained, 'fault')}: the calls were too large or illegal."
        )
    return "\n".join(["Findings:", *lines]) if lines else ""


def _wrapped(head: str, text: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=head, subsequent_indent="    ", break_on_hyphens=False)


def coverage(report: Json) -> str:
    if len(report["coverage"]) > _MOST_PROBLEMS:
        return ""
    tables = []
    for entry in report["coverage"]:
        rows = [[name, sizes_reached(dim["reached"]), dim["legal"]] for name, dim in entry["dims"].items()]
        for name, tensor in entry["tensors"].items():
            reached = "{:.3g} to {:.3g}".format(*tensor["reached"]) if tensor["reached"] else "nothing finite"
            legal = tensor["legal"] + (", any strides" if tensor["may_be_strided"] else "")
            rows.append([name, f"{reached}, {'strided' if tensor['strided'] else 'contiguous'}", legal])
        tables.append(tabulate(rows, [entry["problem"], "reached", "legal"], disable_numparse=True))
    return "\n\n".join(tables)


def sizes_reached(sizes: list[int]) -> str:
    return ", ".join(map(str, sizes)) if len(sizes) <= 6 else f"{len(sizes)} sizes, {sizes[0]} to {sizes[-1]}"


def tolerance(report: Json) -> str:
    if not (data := report["tolerance"]) or not data["faults"] + data["controls"]:
        return ""
    points = [point for point in data["curve"][2::2] if point["tolerance"] < 1][::-1]
    rows = [
        ["detected", *(rate(point["detected"], data["faults"]) for point in points)],
        ["false kills", *(rate(point["false_kills"], data["controls"]) for point in points)],
    ]
    headers = ["rtol = atol", *(f"{point['tolerance']:.0e}" for point in points)]
    lines = [tabulate(rows, headers, colalign=["left", *["right"] * len(points)], disable_numparse=True)]
    windows = data["windows"]
    if len(windows) > _MOST_PROBLEMS:
        lines.append(f"{sum(w['exists'] for w in windows)} of {len(windows)} problems have a safe window.")
    else:
        lines += [window_line(window) for window in windows]
    return "\n".join(lines)


def window_line(window: Json) -> str:
    if not window["exists"]:
        return (
            f"No safe window for {window['problem']}: a correct variant errs by {window['low']:.1e}, and "
            f"{count(window['overlap'], 'exposed fault')} by no more."
        )
    top = f"to {window['high']:.1e}" if window["high"] < UNBOUNDED else "and up"
    return (
        f"Safe window for {window['problem']}: {window['low']:.1e} {top}. It passes every correct variant, "
        "and no fault that these inputs expose."
    )


def rare_rejections(report: Json) -> str:
    """Those that some runs reject and others accept."""
    entries = [entry for entry in (*report["mutants"], *report["controls"]) if entry["repeats"]]
    rare = sorted(
        (e for e in entries if 0 < e["repeats"]["probability"] < 1), key=lambda e: e["repeats"]["probability"]
    )
    if not entries:
        return ""
    rows = [
        [
            entry["id"],
            "control" if entry["benign"] else "fault",
            f"{(odds := entry['repeats'])['rejections']} of {odds['runs']}",
            "{:.1%} to {:.1%}".format(*odds["interval"]),
            "" if entry["benign"] else f"{odds['runs_for_99']} (at most {odds['runs_for_99_at_most']})",
        ]
        for entry in rare[:_MOST_ROWS]
    ]
    title = f"In {report['settings']['repeats']} runs each, {len(rare)} of {len(entries)} verdicts varied."
    headers = ["", "", "rejected", "95% interval", "runs for 99%"]
    return f"{title}\n{tabulate(rows, headers, disable_numparse=True)}" if rows else title


def warnings(report: Json) -> list[str]:
    is_empty = not any(mutant["status"] in FAULTS for mutant in report["mutants"])
    lines = ["no fault was judged, so there is no detection rate."] * is_empty
    for original in report["originals"]:
        if original["status"] == "rejected":
            lines.append(f"the checker rejects the correct {original['file']}, so its faults are skipped.")
        elif original["rejections"]:
            lines.append(
                f"the checker's verdict varies: it rejected the correct {original['file']} in "
                f"{original['rejections']} of {original['runs']} runs. "
                "Faults ran on seeds at which it accepts it."
            )
    if report["settings"]["repeats"] > 1 and not any(o["inputs_vary"] for o in report["originals"]):
        lines.append("the checker passes the same inputs whatever the seed, so repeats vary only the timing.")
    for entry in report["coverage"]:
        strays = [
            f"{n} {e['outside']}"
            for n, e in (*entry["dims"].items(), *entry["tensors"].items())
            if e["outside"]
        ]
        if strays:
            lines.append(
                f"the checker leaves the legal domain of {entry['problem']}, "
                f"where a correct kernel may fail: {listed(strays)}."
            )
    return [f"WARNING: {line}" for line in lines]
