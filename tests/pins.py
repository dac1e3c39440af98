"""Whole results that a refactoring must not change. `python tests/pins.py [NAME...]` records them again.

Every pin comes from the simulator and the public API. A commit that changes one must say why.
"""

import contextlib
import hashlib
import json
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import torch

import mutkern
from mutkern.corpus.patterns import PATTERNS
from mutkern.corpus.recipe import Recipe

ROOT = Path(__file__).resolve().parents[1]
EXAMPLES, FOLDER = ROOT / "examples", ROOT / "tests" / "recorded" / "pins"
SOFTMAX, ERRATIC = EXAMPLES / "softmax", ROOT / "tests" / "erratic_checker.py"
CORPUS_RULES = ["*-bound", "half-*", "drop-barrier", "double-barrier", "wide-exp", "cleared-output"]
CORPUS_RULES += ["drop-term", "reversed-sum", "all-zeros"]
LIBRARY_RULES = ["drop-offset", "half-root", "drop-epsilon", "floor-tiles", "capped-tile", "unmasked-store"]
LIBRARY_RULES += ["exact-root"]
SUITE_RULES = ["split-exp", "short-bound", "contiguous-assumed", "half-exp", "reversed-sum", "one-shape-only"]
HARNESS = shlex.join([sys.executable, str(EXAMPLES / "command" / "eval.py")]) + " {problem} {solution}"

# These depend on the machine, or on the text of mutkern itself.
_VOLATILE = {"versions", "hardware", "seconds", "hashes", "hash", "folder", "command", "checker", "codes"}


def gated():
    folder = EXAMPLES / "kernelbench"
    return mutkern.Imported(folder, solutions=[folder / "gated_triton.py"], max_elements=2**12)


def corpus(out, **options):
    return mutkern.run_audit(ERRATIC, SOFTMAX, rule=CORPUS_RULES, device="cpu", out=out, **options)


def merge(out):
    for index in (1, 2):
        corpus(out / str(index), shard=(index, 2))
    return mutkern.merge_shards([out / "1", out / "2"])


def comparison(out):
    checkers = ["kernelbench-legacy", "strict", "bitwise"]
    options = {"rule": ["half-exp", "wide-exp"], "device": "cpu", "explain": False}
    return mutkern.compare_checkers(checkers, SOFTMAX, out=out, **options)


def kernelbench(out):
    rules = ["drop-activation", "drop-modulo"]
    return mutkern.run_audit("kernelbench", gated(), rule=rules, device="cpu", out=out)


def flashinfer(out):
    rules = ["sum-for-mean", "drop-epsilon"]
    return mutkern.run_audit("flashinfer_bench", EXAMPLES / "flashinfer", rule=rules, device="cpu", out=out)


def command(out):
    rules = ["drop-activation", "drop-modulo", "all-zeros"]
    return mutkern.run_audit(mutkern.Command(HARNESS), gated(), rule=rules, device="cpu", out=out)


def library(out, rule=LIBRARY_RULES):
    with contextlib.chdir(shutil.copytree(EXAMPLES / "library", out / "project")):
        return mutkern.audit_library("tests", "norms/ops.py", rule=rule, device="cpu", out=out, variations=0)


def suite(out):
    report = mutkern.build_suite(SOFTMAX, out, rule=SUITE_RULES, score="none", device="cpu")
    return {"report": report, "checker.py": (out / "checker.py").read_text().splitlines()}


def patterns(out):
    legal = {
        "range": mutkern.Tensor("A B", mutkern.Range(-3, 200)),
        "rows": mutkern.Tensor("A B", mutkern.UnitRows()),
        "indices": mutkern.Tensor(
            "A B", mutkern.Integers(0, 99, padding=-1, distinct=True), dtype=torch.int32
        ),
        "offsets": mutkern.Tensor("B", mutkern.Offsets(50), dtype=torch.int32),
    }
    dims = {"A": mutkern.Dim(1, 9), "B": mutkern.Dim(1, 99)}
    outputs, files = {"y": mutkern.Tensor("A")}, [mutkern.Implementation("none.py")]
    problem = mutkern.Problem(
        name="p", dims=dims, inputs=legal, outputs=outputs, reference=None, implementations=files
    )
    digests = {}
    for pattern in PATTERNS:
        fill = {"pattern": pattern, "scale": 0.7, "axis": 1, "period": 5, "phase": 2}
        recipe = {"dims": {"A": 3, "B": 37}, "tensors": dict.fromkeys(legal, fill), "seed": 1}
        tensors = Recipe.from_json(recipe | {"schedule": "ordinary"}).build(problem)
        digests[pattern] = hashlib.sha256(b"".join(x.numpy().tobytes() for x in tensors)).hexdigest()[:16]
    return digests


def verdicts(report):
    """A line for each variant, since the whole report would take megabytes."""
    entries = (*report["mutants"], *report["controls"], *report["excluded_controls"])
    keys = ("status", "how", "symptom", "exposed", "cause")
    lines = {entry["id"]: " ".join(str(entry.get(key) or "-") for key in keys) for entry in entries}
    return {"families": report["families"], "verdicts": lines}


def whole_library(out):
    return verdicts(library(out, rule=()))


def demo(out):
    return verdicts(mutkern.run_audit(EXAMPLES / "kda" / "checker.py", "kda", device="cpu", out=out))


QUICK = (corpus, merge, comparison, kernelbench, flashinfer, command, library, suite, patterns)
SLOW = (whole_library, demo)


def portable(value):
    """Without what differs between machines. Numbers keep three digits, since libm's last bits differ."""
    if isinstance(value, dict):
        return {key: portable(item) for key, item in value.items() if key not in _VOLATILE}
    if isinstance(value, list | tuple):
        return [*map(portable, value)]
    if isinstance(value, str):
        value = value.replace(str(ROOT), "")
        return re.sub(r"\d\.\d{7,}(e-\d+)?", lambda number: f"{float(number[0]):.3g}", value)
    return float(f"{value:.3g}") if isinstance(value, float) else value


def pinned(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for pin in (*QUICK, *SLOW):
        if pin.__name__ in sys.argv[1:] or (pin in QUICK and not sys.argv[1:]):
            with tempfile.TemporaryDirectory() as folder:
                result = portable(pin(Path(folder)))
            (FOLDER / f"{pin.__name__}.json").write_text(json.dumps(result, indent=1, sort_keys=True) + "\n")
