"""An audit of KernelBench solutions takes those that pass `verify`, and lists the others."""

import json
import re
import shutil

import pytest
import torch

import mutkern
from mutkern import Imported

PROBLEM = """
import torch

rows, columns = 8, 32

class Model(torch.nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(columns))
        self.bias = torch.nn.Parameter(torch.randn(columns))

    def forward(self, x):
        return x * self.weight + self.bias

def get_inputs():
    return [torch.rand(rows, columns)]

def get_init_inputs():
    return [columns]
"""
SOLUTION = """import torch, triton
import triton.language as tl

@triton.jit
def affine(x, weight, bias, y, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    cells = tl.program_id(0) * BLOCK + columns
    tl.store(y + cells, tl.load(x + cells) * tl.load(weight + columns) + tl.load(bias + columns))

@triton.jit
def never_launched(x, weight):
    tl.store(x, tl.load(x) * tl.load(weight))

def never_called(x, weight):
    return x * weight

class ModelNew(torch.nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(columns))
        self.bias = torch.nn.Parameter(torch.randn(columns))

    def forward(self, x):
        y = torch.empty_like(x)
        affine[(x.shape[0],)](x, self.weight, self.bias, y, BLOCK=x.shape[1])
        return y
"""
DRAWN = "torch.nn.Parameter(torch.randn(columns))"
OTHERS = {
    "affine_copied.py": SOLUTION.replace(DRAWN, "torch.nn.Parameter(torch.zeros(columns))"),
    "affine_unweighted.py": SOLUTION.replace(" * tl.load(weight + columns)", ""),
    "affine_unfinished.py": SOLUTION + "def (",
    "affine_unready.py": "import no_such_package\n" + SOLUTION,
    "stray.py": SOLUTION,
}
OTHER_START = """summary = "A weight starts with other values."
[[python]]
pattern = "torch.ones($N)"
replace = "torch.rand($N)"
example = ["torch.ones(n)", "torch.rand(n)"]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("screening")
    files = {"affine.py": PROBLEM, "unsolved.py": PROBLEM, "affine_seeded.py": SOLUTION, **OTHERS}
    files = {f"runs/{name}": text for name, text in files.items()}
    for name, text in (files | {"rules/arithmetic/other-start.toml": OTHER_START}).items():
        (root / name).parent.mkdir(exist_ok=True, parents=True)
        (root / name).write_text(text)
    return root


@pytest.fixture(scope="module")
def report(folder):
    options = {"rule": ["drop-factor", "other-start"], "rules": folder / "rules", "out": folder / "out"}
    return mutkern.run_audit("kernelbench", folder / "runs", device="cpu", jobs=1, **options)


def of(report, file):
    return [mutant for mutant in report["mutants"] if mutant["file"] == file]


def test_a_solution_that_cannot_be_audited_is_a_row(report, folder, cli):
    assert {row["file"]: row["reason_code"] for row in report["unaudited"]} == {
        "affine_unweighted.py": "wrong",
        "affine_unfinished.py": "unreadable",
        "affine_unready.py": "cannot-run",
        "stray.py": "no-problem",
    }
    assert [original["file"] for original in report["originals"]] == ["affine_copied.py", "affine_seeded.py"]
    assert report["complete"] and "run_affine" not in json.dumps(report)
    for shown in (cli("report", folder / "out").stdout, (folder / "out" / "report.html").read_text()):
        assert "Solutions that were not audited" in shown and "no_such_package" in shown


def test_a_run_ends_only_if_no_solution_is_left(report, folder):
    corpus = Imported(folder / "runs", solutions=[folder / "runs" / "affine_unweighted.py"])
    with pytest.raises(
        mutkern.MutkernError, match=r"no solution can be audited.\naffine_unweighted.py: it is wrong"
    ):
        mutkern.list_mutants(corpus)


def test_show_has_the_witness_that_the_audit_found(report, folder):
    (missed,) = [mutant for mutant in of(report, "affine_seeded.py") if mutant["status"] == "missed"]
    assert mutkern.show_mutant(missed["id"], folder / "runs")["witnesses"] == [missed["witness"]]


@pytest.mark.slow
def test_a_solution_on_which_the_checker_dies_is_a_row(tmp_path, write):
    write("runs/affine.py", PROBLEM)
    write("runs/a.py", SOLUTION)
    write("runs/b.py", SOLUTION + "torch.backends.cuda.matmul.allow_tf32 = True\n")
    checker = """
        import os
        def check(kernel, problem):
            kernel(*problem.sample())
            if problem.precision.tf32:
                os._exit(1)
        """
    options = {"rule": "drop-factor", "device": "cpu", "jobs": 1, "explain": False}
    report = mutkern.run_audit(write("checker.py", checker), tmp_path / "runs", **options)
    assert [(row["file"], row["reason_code"]) for row in report["unaudited"]] == [("b.py", "no-verdict")]
    assert {m["file"] for m in report["mutants"] if m["status"] == "missed"} == {"a.py"}


@pytest.mark.slow
def test_an_input_on_which_a_solution_turns_out_wrong_is_discarded(tmp_path, write):
    write("runs/affine.py", PROBLEM)
    # Screening runs the user's own file, and the audit a copy of it.
    fails = f"        return y + (x.max() < 0 and not __file__.startswith('{tmp_path}'))\n"
    write("runs/a.py", SOLUTION.replace("        return y\n", fails))
    found = mutkern.find_witnesses(tmp_path / "runs", rule="cleared-output", device="cpu", jobs=1)
    (control,) = found["mutants"]
    assert control["status"] == "control" and control["inputs_discarded"] >= 2


def test_a_suite_is_refused(folder, tmp_path):
    with pytest.raises(mutkern.MutkernError, match="a suite cannot be built for KernelBench problems"):
        mutkern.build_suite(folder / "runs", tmp_path, device="cpu", jobs=1)


def test_code_that_never_runs_is_not_searched(report):
    dead = [mutant for mutant in of(report, "affine_seeded.py") if 10 < mutant["line"] < 16]
    assert dead and {(m["reason_code"], m["inputs_tried"]) for m in dead} == {("unreached", 0)}


def test_a_mutant_that_ignores_a_weight_of_ones_is_a_missed_fault(report):
    (missed,) = [mutant for mutant in of(report, "affine_seeded.py") if mutant["status"] == "missed"]
    assert "weight" not in missed["diff"].splitlines()[-1] and missed["witness"]["parameters"] == "shifted"


def test_such_a_miss_has_a_cause_and_a_remedy_that_works(report, folder, write):
    (finding,) = report["findings"]
    assert (finding["cause"], finding["tried"], finding["faults"]) == ("parameters", True, 2)
    assert report["coverage"][0]["choices"]["parameters"]["reached"] == ["initial"]
    context, tolerance = re.search(r"`(with .*?)`.* = (\S+)\.$", finding["remedy"]).groups()
    checker = f"""
        import torch, mutkern.testing
        def check(kernel, problem):
            x = torch.rand(problem.sample()[0].shape)
            {context}:
                y, wanted = kernel(x).double(), problem.reference(x.double())
            return torch.allclose(y, wanted, {tolerance}, {tolerance})
        """
    corpus = Imported(folder / "runs", solutions=[folder / "runs" / "affine_seeded.py"])
    again = mutkern.run_audit(write("checker.py", checker), corpus, rule="drop-factor", device="cpu", jobs=1)
    assert again["families"]["arithmetic"]["detected"] == again["families"]["arithmetic"]["faults"] == 2
    assert again["originals"][0]["error"] < 1e-6
    (id,) = {mutant["id"] for mutant in again["mutants"]} & {*finding["mutants"]}
    mutkern.replay(id, corpus, device="cpu", export=folder / "witness.pt")
    saved = torch.load(folder / "witness.pt")
    ignored = saved["inputs"]["x"] * (saved["parameters"]["weight"] - 1)
    assert torch.allclose(saved["expected"]["output"].float() - saved["actual"]["output"], ignored, atol=1e-5)


def test_initial_values_matter_only_if_the_weights_are_not_copied(report):
    statuses = {m["file"]: m["status"] for m in report["mutants"] if m["rule"] == "other-start"}
    assert statuses == {"affine_seeded.py": "detected", "affine_copied.py": "undecided"}


def test_an_id_does_not_depend_on_which_problem_a_solution_is_put_in(tmp_path):
    (tmp_path / "affine.py").write_text(PROBLEM)
    (tmp_path / "b.py").write_text(SOLUTION)
    alone = mutkern.list_mutants(tmp_path, rule="drop-factor")
    (tmp_path / "a.py").write_text(SOLUTION + "torch.backends.cuda.matmul.allow_tf32 = True\n")
    beside = [m for m in mutkern.list_mutants(tmp_path, rule="drop-factor") if m["file"] == "b.py"]
    assert [m["id"] for m in beside] == [m["id"] for m in alone] != []
    assert (alone[0]["problem"], beside[0]["problem"]) == ("affine", "affine-2")


def test_an_audit_takes_the_verdicts_of_verify(folder, tmp_path):
    (solution := tmp_path / "new.py").write_text(f"# {tmp_path}\n{SOLUTION}")
    problem, stages = shutil.copy(folder / "runs" / "affine.py", tmp_path), set()
    mutkern.verify(solution, reference=problem, device="cpu", jobs=1)
    options = {"rule": "all-zeros", "device": "cpu", "jobs": 1, "progress": lambda s, *_: stages.add(s)}
    found = mutkern.find_witnesses(Imported(problem, solutions=[solution]), **options)
    assert [m["status"] for m in found["mutants"]] == ["fault"] and "Searching" not in stages
