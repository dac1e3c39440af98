"""The bundled rules, and reading rules from files."""

import collections

import pytest
import torch

import mutkern
from mutkern.compile import nvrtc, triton
from mutkern.corpus.modules import execute
from mutkern.mutate import examples
from mutkern.mutate.rule import FAMILIES
from mutkern.mutate.rule_files import load_rule, load_rules

RULES = load_rules()
IMPORTS = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"


def test_there_are_fault_and_benign_rules_in_every_family():
    counts = collections.Counter((rule.family, rule.benign) for rule in RULES)
    assert sum(counts[family, False] for family in FAMILIES) >= 50
    assert all(counts[family, False] >= 10 and counts[family, True] >= 3 for family in FAMILIES)
    assert next(rule.languages for rule in RULES if rule.name == "split-exp") == ["cuda", "triton"]


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_a_rule_turns_its_example_into_code_that_compiles(rule):
    for form in rule.forms:
        before, after = form.example
        assert after != before
        assert after in examples.results(form)
        code = examples.framed(form.language, after)
        if form.language == "cuda":
            assert nvrtc.compile_unit(nvrtc.Unit("example.cu", code, "example", 89)).ptx
        elif form.language == "triton":
            module = execute(IMPORTS + code, "example.py", "example")
            launches = []
            with triton.routed(89, 2**16, lambda *launch, seen=launches: seen.append(launch)):
                module.example[(1,)](torch.zeros(16), torch.zeros(16), 5, 3, BLOCK=16)
            assert len(launches) == 1
        else:
            compile(code, "example.py", "exec")


GOOD = """
summary = "A sum becomes a product."
[[cuda]]
pattern = "$A + $B"
replace = "$A * $B"
when = { A = "float" }
example = ["c = a + b;", "c = a * b;"]
"""


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('summary = "A', "summary = A", "line 1"),
        ("summary", "sumary", "did you mean `summary`"),
        ('summary = "A sum becomes a product."', "", "`summary` is missing"),
        ("[[cuda]]", "[cuda]", "`cuda` must be a list"),
        ("[[cuda]]", "benign = 1\n[[cuda]]", "`benign` must be true or false"),
        ("[[cuda]]", "calibrates = true\n[[cuda]]", "only a benign rule"),
        ("[[cuda]]", "format = 2\n[[cuda]]", "reads format 1"),
        ('"$A + $B"', '"$A + "', "cannot parse `$A + `"),
        ('"$A + $B"', '""', "must be an expression"),
        ('"$A * $B"', '"$A * $C"', "unknown placeholder `C`"),
        ('"$A * $B"', '"$A * $B;"', "both be expressions"),
        ('"float"', '"flaot"', "did you mean `float`"),
        ("{ A =", "{ Z =", "unknown placeholder `Z`"),
        ('"float"', "3", "takes text"),
        ('"c = a * b;"', '"c = b * a;"', "but the rule gives ['c = a * b;']"),
        (', "c = a * b;"', "", "two texts"),
    ],
)
def test_a_malformed_rule_is_named_with_its_cause(write, old, new, complaint):
    path = write("arithmetic/product.toml", GOOD.replace(old, new))
    with pytest.raises(mutkern.MutkernError) as caught:
        load_rule(path)
    assert str(caught.value).startswith(f"{path}: ")
    assert complaint in str(caught.value)


def test_a_rule_must_be_in_a_family_and_have_its_own_name(write):
    with pytest.raises(mutkern.MutkernError, match="named after its family"):
        load_rule(write("misc/product.toml", GOOD))
    with pytest.raises(mutkern.MutkernError, match="split-exp is taken"):
        load_rules([write("mine/precision/split-exp.toml", GOOD).parents[1]])


def test_a_users_rule_makes_mutants(write, softmax):
    folder = write("mine/arithmetic/ratio.toml", GOOD.replace("+", "/")).parents[1]
    (mutant,) = mutkern.list_mutants(softmax, rules=folder, rule="ratio")
    assert "+  for (int i = tid; i < n; i += THREADS) y[i] = expf(x[i] - top) * total;" in mutant["diff"]
