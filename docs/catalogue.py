"""Writes catalogue.md from the bundled rules and the committed witnesses: python docs/catalogue.py"""

from __future__ import annotations

import collections
import json
import re
from pathlib import Path

from mutkern.corpus.loader import LoadedProblem, load_corpus
from mutkern.model import FAMILIES
from mutkern.mutate.rule_files import load_rules

ROOT = Path(__file__).parents[1]
INTRODUCTION = """\
# Catalogue

This page lists every bundled problem and rule, with the number of its faults and controls.
Duplicates are not counted. A few witnesses work only on a GPU or only in the simulator, so one audit
finds slightly fewer faults. The `hopper` problems need a GPU of sm_90. No bundled problem has an autotuner
or C++ launch code, so the rules for those have none.
`python docs/catalogue.py` generates the page from the stored witnesses.
"""


def table(headers: list[str], rows: list[list[object]]) -> str:
    lines = [headers, ["---"] * len(headers), *rows]
    return "".join("| " + " | ".join(str(cell) for cell in line) + " |\n" for line in lines)


def languages(loaded: LoadedProblem) -> str:
    sources = [source for original in loaded.originals for source in original.sources]
    cuda = any(name.endswith(".cu") for name, _ in sources)
    triton = any("@triton.jit" in text for _, text in sources)
    gluon = any("@gluon.jit" in text for _, text in sources)
    return ", ".join(name for name, used in (("CUDA", cuda), ("Triton", triton), ("Gluon", gluon)) if used)


def page() -> str:
    rules = {rule.name: rule for rule in load_rules()}
    by_rule, columns, rows = collections.Counter[str](), [*FAMILIES, "faults", "controls"], []
    total = collections.Counter[str]()
    for loaded in load_corpus(ROOT / "corpora"):
        counts = collections.Counter[str]()
        for name, record in json.loads((loaded.folder / "witnesses.json").read_text())["mutants"].items():
            rule = rules[name.rpartition("-")[0]]
            if rule.benign != bool(record["witnesses"]):
                by_rule[rule.name] += 1
                counts.update(["controls"] if rule.benign else [rule.family, "faults"])
        total += counts
        folder = loaded.folder.relative_to(ROOT / "corpora").as_posix()
        dtype = str(next(iter(loaded.problem.outputs.values())).dtype).removeprefix("torch.")
        link = f"[{folder}](../corpora/{folder}/problem.py)"
        rows.append([link, languages(loaded), dtype, *(counts[column] for column in columns)])
    rows.append([f"All {len(rows)}", "", "", *(total[column] for column in columns)])
    parts = [INTRODUCTION, "## Corpora\n", table(["Problem", "Languages", "First output", *columns], rows)]
    for family in FAMILIES:
        parts.append(f"## `{family}` rules\n")
        for benign, headers in ((False, ["Fault rule", "Faults"]), (True, ["Benign rule", "Controls"])):
            rows = [
                [
                    f"`{r.name}`",
                    by_rule[r.name],
                    ", ".join(r.languages),
                    re.sub(r"([*|<])", r"\\\1", r.summary),
                ]
                for r in rules.values()
                if (r.family, r.benign) == (family, benign)
            ]
            parts += [table([*headers, "Languages", "Summary"], rows)] if rows else []
    return "\n".join(parts)


if __name__ == "__main__":
    (ROOT / "docs" / "catalogue.md").write_text(page())
