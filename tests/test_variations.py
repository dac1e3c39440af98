"""Varying a library's tests: witnesses, explanations, the patch and suspected bugs."""

import contextlib
import json
import shutil
import subprocess
import textwrap

import pytest
from conftest import snapshot

import mutkern
from mutkern.subjects.library.variations.source import TestFile as SourceFile

OPS = """
import torch
import triton
import triton.language as tl


@triton.jit
def norm_kernel(x, weight, y, n, BLOCK: tl.constexpr, DOUBLED: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * n + columns, mask=columns < n, other=0.0)
    gains = tl.load(weight + columns, mask=columns < n, other=0.0)
    result = values * tl.rsqrt(tl.sum(values * values, axis=0) / n) * gains
    if DOUBLED:
        result = result + result
    tl.store(y + row * n + columns, result, mask=columns < n)


def norm(x, weight, doubled=False):
    if x.shape[1] % 2 == 0 and x.shape[1] < 16:
        raise ValueError("short rows must be odd")
    y, n = torch.empty(x.shape, device=x.device), x.shape[1]
    if n > 700:
        return norm_of_long_rows(x, weight)
    norm_kernel[(len(x),)](x, weight, y, n, triton.next_power_of_2(n), doubled)
    return y


def norm_of_long_rows(x, weight):
    return x * torch.rsqrt(x.square().mean(1, keepdim=True)) * weight * 1.0


class Norm(torch.nn.Module):
    def __init__(self, n):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(n))

    def forward(self, x):
        return norm(x, self.weight.detach())
"""
TESTS = """
import pytest
import torch
from ops import Norm, norm


class TestNorm:
    @pytest.mark.parametrize("n", [64, 128])
    def test_module(self, n, tmp_path):
        ours = Norm(n).cuda()
        theirs = torch.nn.RMSNorm(n, eps=0.0).cuda()
        x = torch.randn(4, n, device="cuda")
        assert torch.allclose(ours(x), theirs(x), rtol=1e-2, atol=1e-2)


def test_twice():
    x, weight = torch.randn(4, 64, device="cuda"), torch.rand(64, device="cuda")
    torch.testing.assert_close(norm(x, weight), norm(x, weight))
"""
# One fault for each thing that these tests lack, and one edit that changes nothing.
EDITS = {
    "no-weight": ("$A * gains", "$A", "triton"),
    "whole-tile": ("tl.sum($A, axis=0) / n", "tl.sum($A, axis=0) / BLOCK", "triton"),
    "slight": ("tl.rsqrt($A)", "tl.rsqrt($A) * 1.001", "triton"),
    "not-doubled": ("result + result", "result * 3", "triton"),
    "long-rows": ("$A * 1.0", "$A * 2.0", "python"),
    "harmless": (
        "tl.load(weight + $A, mask=$M, other=0.0)",
        "tl.load(weight + $A, mask=$M, other=2.0)",
        "triton",
    ),
}


def write_project(folder):
    (folder / "ops.py").write_text(OPS.lstrip())
    (folder / "test_ops.py").write_text(TESTS.lstrip())
    (rules := folder / "rules" / "arithmetic").mkdir(parents=True)
    for name, (pattern, replacement, language) in EDITS.items():
        example = [
            f"c = {text}".replace("$A", "a").replace("$M", "inside") for text in (pattern, replacement)
        ]
        form = f"pattern = '{pattern}'\nreplace = '{replacement}'\nexample = {example}"
        (rules / f"{name}.toml").write_text(f"summary = 'x'\n[[{language}]]\n{form}")


def audit(device, **options):
    options = {"rule": list(EDITS), "rules": "rules", "device": device, "variations": 18, **options}
    return mutkern.audit_library("test_ops.py", "ops.py", **options)


@pytest.fixture(scope="module")
def audited(tmp_path_factory, device):
    write_project(folder := tmp_path_factory.mktemp("varied"))
    before, out = snapshot(folder), tmp_path_factory.mktemp("out")
    with contextlib.chdir(folder):
        report = audit(device, out=out)
    assert snapshot(folder) == before
    return folder, out, report


def by_rule(report):
    return {mutant["rule"]: mutant for mutant in report["mutants"]}


def finding_of(report, rule):
    (finding,) = [f for f in report["findings"] if by_rule(report)[rule]["id"] in f["mutants"]]
    return finding


def test_variations_prove_the_faults_and_leave_a_harmless_edit_undecided(audited):
    mutants = by_rule(audited[2])
    assert {rule: m["status"] for rule, m in mutants.items()} == dict.fromkeys(EDITS, "missed") | {
        "harmless": "undecided"
    }
    assert "variations of the tests showed nothing" in mutants["harmless"]["reason"]
    changes = {
        rule: [(change["kind"], change["name"]) for change in m["variation"]["changes"]]
        for rule, m in mutants.items()
        if "variation" in m
    }
    assert changes == {
        "no-weight": [("constant", "ours.weight")],
        "whole-tile": [("size", "n")],
        "slight": [],
        "not-doubled": [("argument", "doubled")],
        "long-rows": [("size", "n")],
    }
    assert int(mutants["long-rows"]["variation"]["changes"][0]["value"]) > 700


def test_findings_speak_of_the_tests_own_lines_and_names(audited):
    report = audited[2]
    assert finding_of(report, "no-weight")["text"] == (
        "test_ops.py:9: all elements are equal in ours.weight. "
        "test_ops.py:17 would show some of them, but compares the kernel with itself."
    )
    assert "n is always a power of two" in finding_of(report, "whole-tile")["text"]
    unreached = "test_ops.py:8: n is at most 128. So no test reaches line 28 of ops.py."
    assert finding_of(report, "long-rows")["text"] == unreached
    slight = finding_of(report, "slight")
    assert slight["text"].startswith("test_ops.py:12 uses rtol=1e-2, atol=1e-2. Correct variants need rtol=")
    assert (slight["remedy"], slight["tried"]) == ("Use rtol=1e-4, atol=1e-4.", True)
    doubled = finding_of(report, "not-doubled")
    assert "test_ops.py:17 compares the kernel with itself" in doubled["text"] and not doubled["tried"]


def test_the_patch_detects_what_it_claims_and_no_more(audited, device, tmp_path):
    folder, out, report = audited
    patch, mutants = report["search"]["patch"], by_rule(report)
    claimed = {"no-weight", "whole-tile", "slight", "long-rows"}
    assert set(patch["detects"]) == {mutants[rule]["id"] for rule in claimed}
    assert "mutkern" not in patch["diff"] and patch["lines"] <= 10
    assert not [test for test in patch["tests"] if "edge_cases" in test]  # rows and edits in place serve
    with contextlib.chdir(shutil.copytree(folder, tmp_path / "copy")):
        subprocess.run(["git", "apply", out / "tests.patch"], check=True)
        after = audit(device, variations=0, explain=False)
    assert {rule for rule, m in by_rule(after).items() if m["status"] == "detected"} == claimed


def test_what_the_unchanged_code_gets_wrong_is_a_suspect_and_no_witness(audited, device, tmp_path):
    folder, out, report = audited
    (suspect, *_) = report["search"]["suspects"]
    assert (suspect["changes"][-1]["kind"], suspect["changes"][-1]["name"]) == ("layout", "x")
    witnesses = [m["variation"]["changes"] for m in report["mutants"] if "variation" in m]
    assert not [change for changes in witnesses for change in changes if change["kind"] == "layout"]
    with contextlib.chdir(shutil.copytree(folder, tmp_path / "copy")):
        subprocess.run(["git", "apply", out / "suspects.patch"], check=True)
        with pytest.raises(mutkern.BaselineError, match=suspect["reproducer"]):
            audit(device, variations=0)


def test_limits_in_the_settings_bound_the_search_and_a_later_run_leaves_no_old_patch(
    audited, device, cli, tmp_path
):
    out = shutil.copytree(audited[1], tmp_path / "out")
    with contextlib.chdir(shutil.copytree(audited[0], tmp_path / "copy")):
        limits = '[tool.mutkern]\nvariations = 4\nlegal = {size = "64..512:64", layout = "fixed"}\n'
        (tmp_path / "copy" / "pyproject.toml").write_text(limits)
        words = [
            "--rules=rules",
            "--rule=long-rows",
            "--rule=whole-tile",
            f"--device={device}",
            f"--out={out}",
        ]
        assert cli("audit", "test_ops.py", "--mutate=ops.py", *words).exit_code == 0
    report = json.loads((out / "report.json").read_text())
    assert {m["status"] for m in report["mutants"]} == {"undecided"}
    assert report["settings"]["legal"]["size"] == "64..512:64" and report["search"]["tried"] == 4
    assert not (out / "tests.patch").exists() and (out / "tests.patch.old").exists()


def test_an_input_from_a_fixture_is_varied_and_a_probability_is_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_project(tmp_path)
    (tmp_path / "ops.py").write_text(OPS.replace("/ n) * gains", "/ n + 1e-6) * gains"))
    (tmp_path / "test_ops.py").write_text(
        textwrap.dedent("""\
        import pytest
        import torch
        from ops import norm

        @pytest.fixture
        def x():
            return torch.randn(4, 64, device="cuda")

        def gains():
            return torch.randn(64, device="cuda").sigmoid()

        def test_norm(x):
            weight = gains()
            torch.testing.assert_close(norm(x, weight), torch.rms_norm(x, [64], weight, 1e-6))
        """)
    )
    report = audit("cpu", rule="drop-epsilon", variations=8)
    assert report["search"]["patch"]["detects"] == [mutant["id"] for mutant in report["mutants"]]
    assert "test_norm(x, vary_x=lambda x: x * 1e-3)" in report["search"]["patch"]["diff"]
    assert [suspect["changes"][-1]["name"] for suspect in report["search"]["suspects"]] == ["x"]


@pytest.mark.parametrize("limit", ["n=", "n=a..b", "n=1..8:0"])
def test_a_limit_that_cannot_be_read_is_refused(limit, cli, tmp_path):
    write_project(tmp_path)
    with contextlib.chdir(tmp_path):
        result = cli("audit", "test_ops.py", "--mutate=ops.py", f"--legal={limit}", "--device=cpu")
    assert result.exit_code == 2 and f"--legal {limit}: write a name, and then LOW..HIGH" in result.stderr


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.rstrip("\n").encode(),
        lambda text: text.replace("# a", "# coding: latin-1").encode("latin-1"),
    ],
)
def test_a_patch_applies_to_a_file_as_people_save_it(save, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = textwrap.dedent("""\
        # a
        def test_größe():
            check("é", 1e-2)
        """)
    (path := tmp_path / "test a.py").write_bytes(save(text))
    file = SourceFile(path)
    call = file.tree.body[0].body[0]
    edited = file.edited([file.replace(call.value.args[1], "1e-4"), file.after(call, ["more()"])])
    subprocess.run(["git", "apply"], input=file.diff(edited).encode(file.encoding), check=True)
    wanted = save(text.replace("1e-2)\n", "1e-4)\n    more()\n"))
    assert path.read_bytes().rstrip(b"\n") == wanted.rstrip(b"\n")
