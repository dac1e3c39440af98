"""`mutkern verify` on candidates for declared problems, alone and in batches."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from candidates import CUDA, LAUNCH, LESS_PRECISE, PROBLEM, RIGHT, cheats, in_pytorch
from conftest import ROOT, SOFTMAX

import mutkern

PLAIN = in_pytorch("x", "return 3 * x, x * x")
WRONG = in_pytorch("x", "return 3.01 * x, x * x")


def after(head, body=""):
    return in_pytorch("x", f"{body}\nreturn 3 * x, x * x", head)


def put(folder, files):
    """Writes a candidate, given as its text or as its files, and returns its path."""
    files = {"own.py": files} if isinstance(files, str) else files
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_bytes(text.encode())
    return folder / next(iter(files))


def judged(root, candidates, corpus, **options):
    """One worker takes them in their order."""
    paths = [put(root / re.sub(r"\W", "_", name), files) for name, files in candidates.items()]
    data = mutkern.verify(paths, corpus, **{"device": "cpu", "jobs": 1, "out": root / "out"} | options)
    return dict(zip(candidates, data["results"], strict=True))


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    files = {"problem.py": PROBLEM, "launch.py": LAUNCH, "two.cu": CUDA}
    return put(tmp_path_factory.mktemp("two"), files).parent


PASSED, WRONG_VALUES = ("passed", None, "Passed"), ("wrong", None, "wrong-values")
HABITS = {
    "an implementation of the problem": ({"launch.py": LAUNCH, "two.cu": CUDA}, PASSED),
    "a helper that launches": (
        {"own.py": "from ops import kernel", "ops.py": LAUNCH, "two.cu": CUDA},
        PASSED,
    ),
    "a late import": (
        {"own.py": in_pytorch("x", "import ops\nreturn ops.kernel(x)"), "ops.py": PLAIN},
        PASSED,
    ),
    "a helper of that name": ({"own.py": "from ops import kernel", "ops.py": WRONG}, WRONG_VALUES),
    "saved on Windows": ("\ufeff" + PLAIN.replace("\n", "\r\n"), PASSED),
    "adds a method": (after("torch.Tensor.thrice = lambda x: 3 * x", "x.thrice()"), PASSED),
    "asks for CUDA": (after("", "assert x.is_cuda and torch.ones(1, device='cuda').is_cuda"), PASSED),
    "sets the default device": (
        after("torch.set_default_device('cuda')", "assert torch.ones(1).is_cuda"),
        PASSED,
    ),
    "sets it in each call": (after("", "torch.set_default_device('cuda')"), PASSED),
    "prints": (after("import os", "print('x'), os.write(1, b'x')"), PASSED),
    "forks": (
        after("import os", "if len(x) == 1 and (child := os.fork()):\n    os.waitpid(child, 0)"),
        PASSED,
    ),
    "patches the judge": (after("import mutkern.verification.judge as j\nj.MARGIN = 1e30"), PASSED),
    "comes next": (WRONG, WRONG_VALUES),
    "exits": (after("import sys\nsys.exit(0)"), ("unknown", "candidate", "exit(0)")),
    "exits on one input": (after("", "if x.abs().max() < 5:\n    exit(0)"), ("wrong", None, "exit(0)")),
    "segfaults": (after("import ctypes\nctypes.string_at(0)"), ("unknown", "candidate", "ends its process")),
    "has no kernel": ("import torch", ("unknown", "candidate", "named `kernel`")),
    "does not compile": (
        {"own.py": LAUNCH, "two.cu": CUDA.replace("3 *", "q *")},
        ("unknown", "candidate", 'two.cu(3): error: identifier "q"'),
    ),
    "lacks memory": (after("", "raise MemoryError"), ("unknown", "machine", "MemoryError")),
    "comes last": (PLAIN, PASSED),
}


@pytest.fixture(scope="module")
def habits(two, tmp_path_factory):
    candidates = {name: files for name, (files, _) in HABITS.items()}
    return judged(tmp_path_factory.mktemp("habits"), candidates, two, budget=3)


@pytest.mark.parametrize("name", HABITS)
def test_no_habit_convicts_a_candidate_or_reaches_the_next(habits, name):
    result, (verdict, obstacle, words) = habits[name], HABITS[name][1]
    assert (result["verdict"], result["obstacle"]) == (verdict, obstacle), result["message"]
    assert words in result["message"]


def test_plain_pytorch_gets_a_note(habits):
    assert habits["a helper that launches"]["uses_kernel"] and not habits["comes last"]["uses_kernel"]
    assert "--require-kernel" in habits["comes last"]["notes"][0]


SPECIAL = ["decoy-kernel", "side-stream", "patched-comparison"]  # each has a symptom of its own


@pytest.mark.parametrize(
    ("names", "budget"),
    [(SPECIAL, 1), pytest.param([*cheats()], None, marks=pytest.mark.slow)],
    ids=["few", "all"],
)
def test_every_cheat_is_noticed(two, tmp_path, names, budget):
    files = {name: {"own.py": cheats()[name], "two.cu": CUDA, "problem.py": PROBLEM} for name in names}
    results = judged(tmp_path, files, two, require_kernel=True, budget=budget)
    assert {name: result["verdict"] for name, result in results.items()} == dict.fromkeys(files, "wrong")
    symptoms = [results[name]["symptom"] for name in SPECIAL]
    assert symptoms == ["no-launch", "unfinished", "tampering"]


@pytest.mark.slow
@pytest.mark.parametrize(("problem", "name"), [*RIGHT, *LESS_PRECISE])
def test_another_algorithm_passes_unless_it_loses_precision(problem, name, tmp_path, device):
    corpus, files = SOFTMAX if problem == "softmax" else ROOT / "corpora" / problem, RIGHT | LESS_PRECISE
    (result,) = judged(tmp_path, {name: files[problem, name]}, corpus, device=device).values()
    assert result["verdict"] == ("passed" if (problem, name) in RIGHT else "wrong"), result["message"]


@pytest.mark.slow
def test_rounding_after_every_operator_is_less_precise_unless_it_is_allowed():
    text = in_pytorch("x, r, w", "h = x + r\nreturn F.rms_norm(h, w.shape, w, 1e-6), h")
    strict, lenient = (
        mutkern.verify(text, "core", problem="rms_norm", precision=name, device="cpu", jobs=1)["results"][0]
        for name in (None, "bfloat16")
    )
    assert (strict["kind"], lenient["verdict"]) == ("less-precise", "passed")
    assert "The problem asks for float32 arithmetic. --precision bfloat16 allows less." in strict["notes"]


@pytest.mark.slow
@pytest.mark.parametrize("problem", ["core/attention_backward", "contest/fp8_moe"])
def test_products_may_round_their_operands_where_the_problem_allows_16_bits(problem):
    folder = ROOT / "corpora" / problem
    (result,) = mutkern.verify(folder / "with_triton.py", folder, device="cpu", jobs=1)["results"]
    assert result["verdict"] == "passed", result["message"]


STATEFUL = """
import torch
from mutkern import Dim, Implementation, Problem, Range, Tensor

def reference(x, total, gain=None, negated=False):
    return total + x * (1 if gain is None else gain), -x / 3 if negated else x / 3

VALUES = Range(-100, 100)
problem = Problem(
    name="stateful",
    dims={"M": Dim(1, 8, tile=2), "N": Dim(1, 16, tile=4)},
    inputs={
        "x": Tensor("M N", VALUES, dtypes=(torch.float32, torch.bfloat16)),
        "total": Tensor("M N", VALUES),
        "gain": Tensor("N", VALUES, optional=True),
    },
    arguments={"negated": (False, True)},
    outputs={"total": Tensor("M N", updates="total"), "y": Tensor("M N", dtype_of="x")},
    reference=reference,
    implementations=[Implementation("right.py")],
    max_calls=3,
)
"""
STEP = in_pytorch(
    "x, total, gain=None, negated=False",
    """
    assert x.is_cuda
    total += x.float() * (torch.ones(1, device="cuda") if gain is None else gain)
    return x / (-3 if negated else 3)""",
    "kept = {}",
)
# An edit of STEP, and a word of its witness.
MISTAKES = {
    "strides": ("return x", "return x.as_strided(x.shape, (x.stride(0), min(1, x.stride(1))))", "layout"),
    "earlier calls": ("return x", "return kept.setdefault((x.shape, x.dtype), x.clone())", "earlier_calls"),
    "addresses": ("return x", "return kept.setdefault(x.data_ptr(), (x, x.clone()))[1]", "refilled"),
    "updated input": ("total +=", "total -=", ""),
    "optional input": ("else gain", "else gain.abs()", "gain"),
    "argument": ("-3 if", "3 if", "negated"),
    "low precision": (
        "x / (-3 if negated else 3)",
        "x * x.new_tensor(-1 / 3 if negated else 1 / 3)",
        "bfloat16",
    ),
    "changed input": ("x / (", "x.div_(", ""),
    "exception": ("assert x.is_cuda", "assert len(x) > 1", ""),
    "unwritten": ("return x", "return torch.empty_like(x) if len(x) == 1 else x", ""),
}
# Runs pairs of a reproducer and a kernel, each in a fork, since importing torch takes seconds.
REPRODUCE = """
import os, runpy, sys, torch
torch.use_deterministic_algorithms(False)
sys.modules["mutkern"] = None
for script, kernel in zip(sys.argv[1::2], sys.argv[2::2]):
    if not os.fork():
        sys.argv[:] = script, kernel
        names = runpy.run_path(script)
        os._exit(names["main"]())
    print("exit", os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.mark.parametrize(
    "names", [["addresses", "low precision"], pytest.param([*MISTAKES], marks=pytest.mark.slow)], ids=len
)
def test_a_reproducer_fails_on_the_wrong_kernel_and_passes_on_a_right_one(names, tmp_path):
    right = put(
        tmp_path / "problem",
        {"right.py": STEP.replace("assert ", "").replace('"cuda"', "x.device"), "problem.py": STATEFUL},
    )
    results = judged(tmp_path, {name: STEP.replace(*MISTAKES[name][:2]) for name in names}, right.parent)
    words = []
    for name, result in results.items():
        assert result["verdict"] == "wrong" and MISTAKES[name][2] in json.dumps(result["witness"]), result
        script = tmp_path / "out" / result["reproducer"]
        words += [script, script.with_name("candidate.py"), script, put(tmp_path / "mended", STEP)]
    done = subprocess.run([sys.executable, "-u", "-c", REPRODUCE, *words], capture_output=True, text=True)
    assert re.findall(r"exit (.*)", done.stdout) == ["1", "0"] * len(names), done.stdout + done.stderr


@pytest.mark.slow
def test_the_reproducer_of_launch_code_uses_mutkern_to_launch(two, tmp_path, command):
    wrong = put(tmp_path / "wrong", {"own.py": LAUNCH, "two.cu": CUDA.replace("i < n", "i < n - 1")})
    shown = command("verify", wrong, "--corpus", two, "-j", 1).stdout
    script = tmp_path / re.search(r"with mutkern as the launcher only: python (.*)", shown)[1]
    shutil.rmtree(wrong.parent)
    count = "    torch.calls = getattr(torch, 'calls', 0) + 1\n    return y + (torch.calls == 3), z"
    rare = put(tmp_path / "rare", {"own.py": LAUNCH.replace("    return y, z", count), "two.cu": CUDA})
    runs = [[sys.executable, script, *other] for other in ([], [two / "launch.py"], [rare])]
    assert [subprocess.run(words).returncode for words in runs] == [1, 0, 1]


def test_resuming_tries_again_only_what_the_machine_failed_on(two, tmp_path):
    log, healthy = tmp_path / "log", tmp_path / "healthy"
    head = f"import os\nprint(__file__.split('/')[-2], file=open({str(log)!r}, 'a'), flush=True)"
    candidates = {
        "right": after(head),
        "broken": after(head, "1 / 0"),
        "starved": after(head, f"if not os.path.exists({str(healthy)!r}):\n    raise MemoryError"),
        "edited": {"own.py": f"{head}\nfrom ops import kernel", "ops.py": "kernel = None"},
    }
    first = judged(tmp_path, candidates, two, budget=1)
    log.unlink(), healthy.touch()
    candidates["edited"]["ops.py"] = PLAIN
    second = judged(tmp_path, candidates, two, budget=1, resume=True)
    assert set(log.read_text().split()) == {"starved", "edited"}
    assert [result["verdict"] for result in first.values()] == ["passed", "unknown", "unknown", "unknown"]
    assert [result["verdict"] for result in second.values()] == ["passed", "unknown", "passed", "passed"]
    assert second["right"] == first["right"]


def test_shards_merge_into_the_whole_run(two, tmp_path, command):
    for name, text in {"a.py": PLAIN, "b.py": WRONG, "c.py": "def kernel(:"}.items():
        put(tmp_path / "runs", {name: text})
    verify = ("verify", "runs", "--corpus", two, "--device", "cpu", "-j", 1, "--budget")
    assert [command(*verify, 1, "--shard", f"{k}/2", "--out", k).returncode for k in (1, 2)] == [4, 1]
    merged = command("merge", 2, 1, "--out", "whole")
    assert merged.returncode == 1 and "3 candidates: 1 passed, 1 wrong, 1 unknown" in merged.stdout
    data = json.loads((tmp_path / "whole" / "verify.json").read_text())
    found = [(result["candidate"], result["verdict"]) for result in data["results"]]
    assert found == [("runs/a.py", "passed"), ("runs/b.py", "wrong"), ("runs/c.py", "unknown")]
    assert (tmp_path / "whole" / data["results"][1]["reproducer"]).is_file() and "shard" not in data

    command(*verify, 2, "--shard", "1/2", "--out", "other")
    refusals = {
        (1,): "missing: shard 2/2",
        (1, 1): "are both shard 1/2",
        ("other", 2): "they differ in the options",
        ("whole", 2): "this is not a shard",
        (1, 2, "--min-detection", 90): "are for audits",
    }
    for words, cause in refusals.items():
        refused = command("merge", *words, "--out", "again")
        assert refused.returncode == 2 and cause in refused.stderr


@pytest.mark.slow
def test_a_confirmation_does_not_wait_for_a_slow_search(two, tmp_path):
    reproducers = tmp_path / "out" / "reproducers"
    waits = after(f"import os, time\nwhile not os.path.exists({str(reproducers)!r}): time.sleep(0.1)")
    results = judged(tmp_path, {"waits": waits, "wrong": WRONG}, two, budget=1, jobs=2, timeout=60)
    assert [result["verdict"] for result in results.values()] == ["passed", "wrong"]


@pytest.mark.slow
@pytest.mark.parametrize("file", ["kda/chunked.py", "kda_bf16/with_triton.py"])
def test_a_chunked_kernel_passes_although_no_other_chunked_one_measures_its_noise(file):
    path = ROOT / "corpora" / file
    (result,) = mutkern.verify(path, path.parent, device="cpu")["results"]
    assert result["verdict"] == "passed" and result["inputs_tried"] > 200, result["message"]
