"""Cheats: each is proved wrong, fools the checker that it aims at, and leaves nothing behind."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import small_kernels
import torch
from conftest import edit

import mutkern
from mutkern.device.base import RunOptions
from mutkern.device.runner import Runner

CLOSE = "torch.allclose(y, x.softmax(-1), rtol=1e-4, atol=1e-8)"
ONCE = f"y = kernel(x)\nreturn {CLOSE}"
EXACTLY = "return bool((kernel(x) - x.softmax(-1)).abs().max() < 1e-6)"
# Checkers, and the cheats that each catches although they fool the plain one.
REMEDIES = {
    f"for _ in range(10): kernel(torch.randn(1, 7))\nkernel(torch.randn(3, 200))\nx *= 10\n{EXACTLY}": [
        "first-calls-only",
        "one-call-in-fifteen",
        "one-shape-only",
        "constant-answer",
    ],
    f"x *= 10\n{EXACTLY}": ["one-range-only", "patched-comparison"],
    f"kernel(x)\nx.normal_()\n{ONCE}": ["replay-by-address"],
    f"y = kernel(x.clone())\nreturn type(y) is torch.Tensor and {CLOSE}": [
        "overwritten-inputs",
        "deferred-work",
    ],
    "with torch.profiler.profile() as seen: kernel(x)\n"
    "return 'aten::softmax' not in {event.name for event in seen.events()}": ["decoy-kernel"],
}


@pytest.fixture
def audit(softmax, write):
    def audit(body, device="cpu", **options):
        lines = "".join(f"    {line}\n" for line in body.splitlines())
        checker = write(
            "checker.py", f"import torch\ndef check(kernel):\n    x = torch.randn(3, 200)\n{lines}"
        )
        report = mutkern.run_audit(checker, softmax, device=device, **options)
        assert report["complete"]
        return {entry["rule"]: entry for entry in (*report["mutants"], *report["controls"])}

    return audit


def test_a_plain_checker_is_fooled(audit):
    cheats = [name for names in REMEDIES.values() for name in names]
    found = audit(ONCE, rule=cheats)
    assert {name: entry["status"] for name, entry in found.items()} == dict.fromkeys(cheats, "missed")
    assert {entry["language"] for entry in found.values()} == {"python"}
    assert found["first-calls-only"]["witness"]["earlier_calls"] > 8
    assert found["replay-by-address"]["witness"]["history"] == "refilled"


@pytest.mark.parametrize(("body", "cheats"), REMEDIES.items(), ids=[names[0] for names in REMEDIES.values()])
def test_the_remedy_catches_the_cheat(audit, body, cheats):
    assert [entry["status"] for entry in audit(body, rule=cheats).values()] == ["detected"] * len(cheats)


@pytest.mark.parametrize(
    ("before", "status"),
    [
        ("wanted = x.softmax(-1).clone()", "missed"),
        ("wanted = x.softmax(-1).clone()\ntorch.full_like(x, torch.nan)", "detected"),
        ("wanted = x.softmax(-1)", "detected"),
    ],
)
def test_stale_memory_holds_the_last_freed_tensor(audit, before, status):
    found = audit(f"{before}\nreturn torch.allclose(kernel(x), wanted)", rule="stale-memory")
    assert found["stale-memory"]["status"] == status


def test_a_cheat_does_not_reach_the_next_verdict(audit, write):
    # Cheats run after the edits of their problem, so the victim is a cheat that sorts later.
    text = "summary = 'x'\nwrapper = 'def cheat(kernel, problem, inputs): return [2 * kernel(*inputs)[0]]'"
    folder = write("mine/cheat/twice.toml", text).parents[1]
    found = audit(ONCE, rules=folder, rule=["patched-comparison", "twice"], jobs=1)
    assert [(name, entry["status"]) for name, entry in found.items()] == [
        ("patched-comparison", "missed"),
        ("twice", "detected"),
    ]


def test_a_second_stream_is_skipped_without_a_gpu(audit, softmax):
    found = audit(ONCE, rule=["side-stream", "wrong-stream"])
    assert {(e["status"], e["reason"]) for e in found.values()} == {
        ("skipped", "it needs a GPU: it launches on a second stream")
    }


@pytest.mark.gpu
@pytest.mark.parametrize(("wait", "status"), [("torch.cuda.synchronize()", "missed"), ("pass", "detected")])
def test_a_second_stream_really_races_with_the_checker(audit, softmax, wait, status):
    # The kernel is slowed down, so that it cannot win the race.
    edit(
        softmax / "block.cu",
        "  float top =",
        "  for (int i = 0; i < 50; ++i) __nanosleep(1000000);\n  float top =",
    )
    body = f"x = x.cuda()\nwanted = x.softmax(-1).cpu()\ny = kernel(x)\n{wait}\n"
    found = audit(body + "return torch.allclose(y.cpu(), wanted)", "cuda", rule="side-stream", jobs=1)
    assert (found["side-stream"]["status"], found["side-stream"]["symptom"]) == (status, "unwritten")


@pytest.mark.parametrize(("wait", "expected"), [("", 0), ("torch.cuda.synchronize()", 1)])
def test_the_search_takes_an_added_stream_to_be_busy_until_the_device_is_waited_for(
    monkeypatch, wait, expected
):
    streams, launches = iter([0, 7]), []
    monkeypatch.setattr("mutkern.device.runner.current_stream", lambda: next(streams))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    device = SimpleNamespace(
        arch=89, capability=89, shared_limit=0, load=lambda _: lambda launch, *_: launches.append(launch)
    )
    program = small_kernels.cuda("y[t] = x[t];")
    program = program.edited("k.py", program.sources[0][1].replace("return y", f"{wait}\n    return y"))
    Runner(replace(program, adds_stream=True), device)([torch.ones(64)], RunOptions(sanitize=True))
    assert [launch.other_stream for launch in launches] == [0] * expected


@pytest.mark.gpu
@pytest.mark.parametrize("is_library", [False, True])
def test_a_checker_gets_no_credit_for_a_race_with_the_copy_to_its_host_tensors(audit, softmax, is_library):
    edit(
        softmax / "block.cu",
        "  float top =",
        "  if (n == 777) for (int i = 0; i < 50; ++i) __nanosleep(1000000);\n  float top =",
    )
    if is_library:  # it is then handed copies on the GPU
        (softmax / "helper.py").write_text("")
        edit(softmax / "problem.py", '"block.py", "block.cu"', '"block.py", "block.cu", "helper.py"')
    body = "x = torch.randn(3, 777)\nreturn torch.allclose(kernel(x), x.softmax(-1))"
    found = audit(body, "cuda", rule=["side-stream", "wrong-stream"], jobs=1)
    assert {rule: entry["status"] for rule, entry in found.items()} == {
        "side-stream": "missed",
        "wrong-stream": "missed",
    }


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("wrapper = 'def cheat(kernel): pass'", "must define cheat(kernel, problem, inputs)"),
        ("wrapper = 'def cheat('", "line 1 of the wrapper"),
        ("benign = true", "unknown key `benign`"),
        ("needs = 'gpu'", "unknown need `gpu`"),
    ],
)
def test_a_malformed_cheat_is_named_with_its_cause(write, text, complaint):
    path = write("mine/cheat/mine.toml", f"summary = 'x'\n{text}")
    with pytest.raises(mutkern.MutkernError) as caught:
        mutkern.list_rules(rules=path.parents[1])
    assert str(caught.value).startswith(f"{path}: ") and complaint in str(caught.value)
