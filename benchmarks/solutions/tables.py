"""Prints the study's tables, in Markdown, from the counts that audit.py has stored.

    python benchmarks/solutions/tables.py OUT/audit.jsonl

Mutants of one solution are alike, so each 95% interval comes from drawing whole solutions again.
"""

import argparse
import collections
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from suite_inputs import ORDINARY
from tabulate import tabulate

from mutkern import cover
from mutkern.model import FAMILIES

Row = dict[str, Any]
Table = tuple[str, list[str], list[list[object]]]
_DRAWS, _OUTSIDE = 4000, ("undecided", "unreached", "latent", "equivalent", "duplicate", "unviable", "error")


def resampled(pairs: Sequence[Any], seed: int = 0) -> np.ndarray:
    """Sums the solutions' counts for each bootstrap draw."""
    counts = np.array(pairs, dtype=float)
    weights = np.random.default_rng(seed).multinomial(len(counts), [1 / len(counts)] * len(counts), _DRAWS)
    return np.tensordot(weights, counts, 1)


def rate(pairs: Sequence[tuple[int, int]]) -> str:
    """Formats a share, given each solution's part and whole. All or none gets no interval."""
    part, whole = (sum(pair[side] for pair in pairs) for side in (0, 1))
    if not 0 < part < whole:
        return f"{part}/{whole}"
    sums = resampled(pairs)
    sums = sums[sums[:, 1] > 0]
    low, high = np.percentile(100 * sums[:, 0] / sums[:, 1], (2.5, 97.5))
    return f"{part}/{whole}, {100 * part / whole:.1f}% ({low:.0f} to {high:.0f})"


def total(row: Row, checker: str, key: str, family: str = "") -> int:
    families = row["checkers"][checker].get("families", {})
    return sum(counts.get(key, 0) for name, counts in families.items() if family in ("", name))


def accepting(rows: Sequence[Row], *checkers: str) -> list[Row]:
    """The audited solutions that all of these checkers accept."""
    return [row for row in rows if all("families" in row.get("checkers", {}).get(c, {}) for c in checkers)]


def outcomes(rows: Sequence[Row]) -> Table:
    found = collections.Counter(
        (row["verdict"], row["language"], row.get("unaudited") or row.get("unfinished") or "done")
        for row in rows
    )
    return (
        "Solutions",
        ["verdict", "language", "outcome", "solutions"],
        [[*k, n] for k, n in sorted(found.items())],
    )


def on_mutants(passed: Sequence[Row], checkers: Sequence[str]) -> Iterator[Table]:
    def shares(rows: Sequence[Row], checker: str, family: str = "") -> tuple[str, str]:
        keys = ("faults", "detected", "controls", "false_kills")
        counts = [[total(row, checker, key, family) for key in keys] for row in rows]
        return rate([(f - d, f) for f, d, *_ in counts]), rate([(k, c) for *_, c, k in counts])

    audited, table = [row for row in passed if "checkers" in row], []
    for checker in checkers:
        own = accepting(audited, checker)
        by_language = (shares([r for r in own if r["language"] == x], checker)[0] for x in ("triton", "cuda"))
        table.append([checker, len(own), len(audited) - len(own), *shares(own, checker), *by_language])
    headers = ["checker", "solutions", "rejects the solution", "missed", "false kills"]
    yield "Mutants", [*headers, "missed in Triton", "missed in CUDA"], table
    families = [family for family in FAMILIES if family != "cheat"]
    table = [[c, *(shares(accepting(audited, c), c, family)[0] for family in families)] for c in checkers]
    faults = [fault["in_constructor"] for row in audited for fault in row.get("faults", ())]
    yield (
        f"Missed faults by family. Of {len(faults)} faults, {sum(faults)} are in `__init__`",
        ["checker", *families],
        table,
    )
    table = [
        [c, *(sum(total(r, c, key) for r in accepting(audited, c)) for key in _OUTSIDE)] for c in checkers
    ]
    yield "Mutants outside the rates", ["checker", *_OUTSIDE], table


def on_real_bugs(wrong: Sequence[Row], checkers: Sequence[str]) -> Table:
    kinds = sorted({row["kind"] for row in wrong})

    def share(checker: str, kind: str) -> str:
        verdicts = (row["rejected"].get(checker) for row in wrong if kind in ("", row["kind"]))
        return rate([(verdict, 1) for verdict in verdicts if verdict is not None])

    table = [[checker, *(share(checker, kind) for kind in ("", *kinds))] for checker in checkers]
    smaller = sum(not row["at_witness_sizes"] for row in wrong)
    title = f"Wrong solutions that a checker rejects. {smaller} ran at other sizes than their witness"
    return title, ["checker", "all", *kinds], table


def rank_agreement(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Kendall's tau-b along the last axis. It is NaN if either side has only ties."""
    a, b = (np.sign(x[..., None] - x[..., None, :]) for x in (first, second))
    with np.errstate(invalid="ignore"):
        return (a * b).sum((-1, -2)) / np.sqrt((a * a).sum((-1, -2)) * (b * b).sum((-1, -2)))


def agreement(passed: Sequence[Row], wrong: Sequence[Row], checkers: Sequence[str]) -> Iterator[Table]:
    """Compares the checkers on the faults and the wrong solutions that all of them have judged."""
    mutants = []
    for row in accepting(passed, *checkers):
        statuses = [[fault["status"][c] for c in checkers] for fault in row.get("faults", ())]
        judged = [own for own in statuses if {*own} <= {"detected", "missed"}]
        mutants.append(
            [(sum(own[i] == "detected" for own in judged), len(judged)) for i in range(len(checkers))]
        )
    verdicts = ([row["rejected"].get(c) for c in checkers] for row in wrong)
    bugs = [[(verdict, 1) for verdict in own] for own in verdicts if None not in own]
    if not (bugs and any(own[0][1] for own in mutants)):
        return
    table = [
        [c, *(rate([own[i] for own in side]) for side in (mutants, bugs))] for i, c in enumerate(checkers)
    ]
    tau = rank_agreement(*(np.array(side, dtype=float).sum(0)[:, 0] for side in (mutants, bugs)))
    drawn = rank_agreement(resampled(mutants)[..., 0], resampled(bugs, 1)[..., 0])
    title = "Mutants against real bugs: the ranks cannot be compared, since one side has only ties"
    if not np.isnan(tau):
        low, high = np.nanpercentile(drawn, (2.5, 97.5))
        title = f"Mutants against real bugs: Kendall's tau is {tau:.2f} ({low:.2f} to {high:.2f})"
    yield title, ["checker", "faults detected", "wrong solutions rejected"], table


def fitted_suite(passed: Sequence[Row]) -> list[str]:
    """The ordinary input, and the fewest others that expose the remaining faults of these solutions."""
    exposed = [fault["exposed_by"] or [] for row in passed for fault in row.get("faults", ())]
    left = [own for own in exposed if ORDINARY not in own]
    names = sorted({name for own in left for name in own})
    found = cover.solve([frozenset(map(names.index, own)) for own in left], [1.0] * len(names))
    return [ORDINARY, *(names[column] for column in found.columns)]


def suites(passed: Sequence[Row], wrong: Sequence[Row]) -> Table:
    def problem(row: Row) -> tuple[str, ...]:
        return Path(row["problem"]).parts[-2:]

    def caught(row: Row, suite: Sequence[str]) -> tuple[int, int]:
        return not {*suite}.isdisjoint(row["exposed_by"]), 1

    by_problem = collections.defaultdict(list)
    for row in passed:
        by_problem[problem(row)] += [row] * bool(row.get("faults"))
    general, paired = fitted_suite(passed), [row for row in wrong if by_problem[problem(row)]]
    faults = [[f for f in row.get("faults", ()) if f["exposed_by"] is not None] for row in passed]
    covered = rate([(sum(caught(fault, general)[0] for fault in own), len(own)) for own in faults])
    table: list[list[object]] = [
        [name, *(rate([caught(row, suite(row)) for row in rows]) if rows else "-" for rows in groups)]
        for name, suite, groups in (
            ("the ordinary input alone", lambda _: [ORDINARY], (wrong, paired)),
            ("fitted to the problem's mutants", lambda r: fitted_suite(by_problem[problem(r)]), ([], paired)),
            ("fitted to all mutants", lambda _: general, (wrong, paired)),
            ("every input that a suite could have", lambda row: row["exposed_by"], (wrong, paired)),
        )
    ]
    title = f"Wrong solutions that suites catch. The general suite has the inputs {', '.join(general)}"
    title += f". Of the faults it exposes {covered}"
    return title, ["suite", "all", "with a passing solution of the same problem"], table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    lines = map(json.loads, parser.parse_args().results.read_text("utf-8").splitlines())
    rows = [row for row in lines if "solution" in row]
    passed = [row for row in rows if row["verdict"] == "passed"]
    wrong = [row for row in rows if "rejected" in row]
    checkers = sorted({name for row in rows for name in (*row.get("checkers", ()), *row.get("rejected", ()))})
    tables = [outcomes(rows), *on_mutants(passed, checkers), on_real_bugs(wrong, checkers)]
    for title, headers, table in (*tables, *agreement(passed, wrong, checkers), suites(passed, wrong)):
        print(f"{title}.\n\n{tabulate(table, headers, 'github', disable_numparse=True)}\n")


if __name__ == "__main__":
    main()
