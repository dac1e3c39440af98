"""The bundled rules, and reading rules from files."""

import collections

import pytest
import torch
from conftest import edit

import mutkern
from mutkern.compile import nvrtc, triton
from mutkern.corpus.modules import execute
from mutkern.model import FAMILIES
from mutkern.mutate import examples
from mutkern.mutate.rule_files import load_rule, load_rules

RULES = load_rules()
HOPPER_EDITION = 3
IMPORTS = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"


def test_there_are_fault_and_benign_rules_in_every_family():
    counts = collections.Counter((rule.family, rule.benign) for rule in RULES)
    edits = [family for family in FAMILIES if family != "cheat"]
    assert sum(counts[family, False] for family in edits) >= 150
    assert sum(counts[family, True] for family in edits) >= 25
    assert all(counts[family, False] >= 15 for family in FAMILIES)
    assert all(counts[family, True] >= 3 for family in edits)
    assert next(rule.languages for rule in RULES if rule.name == "split-exp") == ["cuda", "triton"]


@pytest.mark.parametrize("rule", [rule for rule in RULES if rule.forms], ids=lambda rule: rule.name)
def test_a_rule_turns_its_example_into_code_that_compiles(rule):
    for form in rule.forms:
        before, after = form.example
        assert after != before
        assert after in (examples.results(form) or examples.results(form, loosely=True))
        code = examples.framed(form.language, after)
        if form.language == "cpp" or form.edition == HOPPER_EDITION:  # these call a project's own functions
            assert not examples.SOURCES[form.language](code).root.broken
        elif form.language == "cuda":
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
        ('"$A * $B"', '"$A * $"', "needs a name"),
        ('"$A * $B"', '"$A * $B;"', "both be expressions"),
        ('"float"', '"flaot"', "did you mean `float`"),
        ("{ A =", "{ Z =", "unknown placeholder `Z`"),
        ('"float"', "3", "takes text"),
        ("when =", 'defined = { Z = "$_ + 1" }\nwhen =', "unknown placeholder `Z`"),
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


def test_a_definition_is_the_nearest_one_above_in_scope(write, softmax):
    source = """
        __global__ void k(float* x, float a, float b) {
          float v = a * b;
          x[0] = v;
          if (a) { float v = b * b; x[1] = v; }
          x[2] = v;
          v = a + b;
          x[3] = v;
        }
    """
    write(softmax / "block.cu", source)
    diffs = [mutant["diff"] for mutant in mutkern.list_mutants(softmax, rule="value-before-factor")]
    assert [diff.splitlines()[-1].strip("+ ") for diff in diffs] == [
        "x[0] = a;",
        "if (a) { float v = b * b; x[1] = b; }",
        "x[2] = a;",
    ]


def test_a_comment_silences_a_site_and_the_report_gives_its_reason(softmax):
    edit(
        softmax / "block.cu", "/ total;", "/ total;  // mutkern: skip split-*, gain-error -- tested elsewhere"
    )
    edit(softmax / "row.py", "    weights =", "    # mutkern: skip * -- a hot loop\n\n    weights =")
    report = mutkern.run_audit(softmax / "checker.py", softmax, rule="split-exp", device="cpu")
    assert [(mutant["status"], mutant["reason"]) for mutant in report["mutants"]] == [
        ("missed", None),
        ("skipped", "silenced by a comment: tested elsewhere"),
        ("skipped", "silenced by a comment: a hot loop"),
    ]
    assert report["families"]["precision"]["faults"] == 1


@pytest.mark.parametrize("comment", ["skip split-exp", "skip -- why", "ignore split-exp -- why", "skip x --"])
def test_a_silencing_comment_needs_a_rule_and_a_reason(softmax, comment):
    edit(softmax / "block.cu", "// One", f"/* mutkern: {comment} */\n// One")
    with pytest.raises(
        mutkern.MutkernError, match=r"block\.cu: .*line 1: write `mutkern: skip RULE -- REASON`"
    ):
        mutkern.list_mutants(softmax)
