"""One kernel and one call, audited as a corpus and as a library, give each mutant the same verdict."""

import pytest
from conftest import entries_of

import mutkern

OPS = """
import torch
import triton
import triton.language as tl


@triton.jit
def norm_kernel(x, weight, y, n, eps, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * n + columns, mask=columns < n, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, axis=0) / n + eps)
    gains = tl.load(weight + columns, mask=columns < n, other=0.0).to(tl.float32)
    tl.store(y + row * n + columns, {result}, mask=columns < n)


def norm(x, weight):
    y = torch.empty(x.shape, dtype=torch.{output}, device=x.device)
    norm_kernel[(len(x),)](x, weight, y, x.shape[1], 1e-5, BLOCK=128)
    return y
"""
CASE = """
import torch


def inputs():
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(shape, generator=generator).to(torch.{dtype}) for shape in ((16, 100), (100,))]


def reference(x, weight):
    values, gains = x.double(), weight.double()
    scale = (values.square().mean(1, keepdim=True) + 1e-5).rsqrt()
    result = {result}
    return result if result.is_floating_point() else result.to(torch.uint8)


def check(kernel):
    y, wanted = kernel(*inputs()).cpu().double(), reference(*inputs()).double()
    return {comparison}
"""
TEST = """
from case import check
from ops import norm


def test_norm():
    assert check(lambda x, weight: norm(x.cuda(), weight.cuda()))
"""
PROBLEM = """
import torch
from case import inputs, reference

from mutkern import Custom, Dim, Implementation, Problem, Tensor

x, weight = inputs()
options = {{"dtype": torch.{dtype}, "contiguous": True}}
problem = Problem(
    name="ops",
    dims={{"R": Dim(16, 16), "N": Dim(100, 100)}},
    inputs={{
        "x": Tensor("R N", Custom(lambda _: x.clone()), **options),
        "weight": Tensor("N", Custom(lambda _: weight.clone()), **options),
    }},
    outputs={{"y": Tensor("R N", dtype=torch.{output})}},
    reference=reference,
    implementations=[Implementation("launch.py", "../ops.py")],
)
"""
LAUNCH = """
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from ops import norm as kernel
"""
CLOSE = {"result": "values * scale * gains", "comparison": "torch.allclose(y, wanted, rtol=2e-2, atol=2e-2)"}
KINDS = {
    "float32": {"dtype": "float32", "output": "float32", **CLOSE},
    "bfloat16": {"dtype": "bfloat16", "output": "bfloat16", **CLOSE},
    "mask": {
        "dtype": "float32",
        "output": "uint8",
        "result": "values * scale > gains",
        "comparison": "(y != wanted).sum() < 40",
    },
}
RULES = ["gain-error", "drop-factor", "half-root", "bfloat-statistic", "sample-variance", "padded-count"]
RULES += ["drop-epsilon", "unmasked-store", "reversed-order", "exact-root", "reciprocal-product"]


def audit_both(write, monkeypatch, device, kind, rules):
    fields = KINDS[kind]
    files = {"ops.py": OPS, "case.py": CASE, "test_ops.py": TEST, "corpus/problem.py": PROBLEM}
    for name, text in (files | {"corpus/case.py": CASE, "corpus/launch.py": LAUNCH}).items():
        folder = write(name, text.format(**fields)).parents[name.count("/")]
    monkeypatch.chdir(folder)
    # The domain holds one input, so a small budget tries it with every instrument.
    mutkern.find_witnesses("corpus", rule=rules, budget=6, device=device)
    corpus = mutkern.run_audit("case.py", "corpus", rule=rules, device=device)
    return corpus, mutkern.audit_library("test_ops.py", "ops.py", rule=rules, device=device, variations=0)


def verdicts(report):
    return {
        (entry["rule"], entry["diff"].splitlines()[-1]): (entry["status"], entry.get("cause"))
        for entry in entries_of(report)
    }


@pytest.mark.parametrize("kind", KINDS)
def test_each_mutant_gets_the_same_verdict(write, monkeypatch, device, kind):
    corpus, library = audit_both(write, monkeypatch, device, kind, RULES)
    assert verdicts(library) == verdicts(corpus)
    assert library["families"].keys() == corpus["families"].keys()
    for family, counts in corpus["families"].items():
        assert counts.items() <= library["families"][family].items()
    by_rule = {rule: verdict for (rule, _), verdict in verdicts(library).items()}
    assert {status for status, _ in by_rule.values()} >= {"detected", "missed", "accepted"}
    # An error of half a percent in the scale changes a few elements of the mask.
    assert by_rule["sample-variance"] == ("missed", "tolerance")
    # Its error is 5e-6, which only float32 outputs can show.
    assert by_rule["drop-epsilon"][0] == ("missed" if kind == "float32" else "undecided")
    if kind != "mask":
        assert by_rule["gain-error"] == ("missed", "tolerance")
