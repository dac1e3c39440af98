"""The bundled KDA corpus, and the story it was built to tell."""

import json
from dataclasses import replace

import pins
import pytest
import torch
from conftest import ROOT

import mutkern
from mutkern.corpus.edges import ragged
from mutkern.corpus.loader import load_corpus
from mutkern.corpus.recipe import TensorFill
from mutkern.device import choose, open_device
from mutkern.device.base import RunOptions
from mutkern.device.runner import Runner
from mutkern.model import FAMILIES
from mutkern.selection import Catalogue
from mutkern.witness.candidates import shared_pool
from mutkern.witness.judge import MARGIN
from mutkern.witness.state import ProblemState

(KDA,) = load_corpus("kda")
CHECKER = ROOT / "examples" / "kda" / "checker.py"


@pytest.fixture(scope="module")
def state(device):
    return ProblemState(KDA, Catalogue.load("kda", ()).mutants, choose(device), pool=None)


@pytest.mark.parametrize(("decay", "status"), [("-0.5", "missed"), ("-5.0", "detected")])
def test_only_strong_decay_exposes_the_split_exponential(write, device, decay, status):
    text = CHECKER.read_text()
    assert "-0.5 *" in text and "rtol=1e-2, atol=1e-2" in text
    checker = write("checker.py", text.replace("-0.5 *", f"{decay} *").replace("1e-2", "1e-4"))
    report = mutkern.run_audit(checker, "kda", rule="split-exp", device=device)
    assert [original["status"] for original in report["originals"]] == ["accepted"] * 2
    assert [mutant["status"] for mutant in report["mutants"]] == [status] * 2


@pytest.mark.parametrize(
    ("target", "sample"),
    [
        ("cpu", ("--sample", 48, "--stratify")),
        pytest.param("cpu", (), marks=pytest.mark.slow),
        pytest.param("cuda", (), marks=pytest.mark.gpu),
    ],
    ids=["sample", "cpu", "cuda"],
)
def test_the_demo(command, tmp_path, target, sample):
    options = ("--device", target, "--verbose", *sample)
    result = command("audit", CHECKER, "--corpus", ROOT / "corpora" / "kda", *options)
    assert result.returncode == 0
    report = json.loads((tmp_path / "mutkern.out" / "report.json").read_text())
    assert (report["schema"], report["complete"], report["environment"]["device"]) == (1, True, target)
    assert ("simulated" in result.stdout) == (target == "cpu")

    faults = [mutant for mutant in report["mutants"] if mutant["status"] in ("detected", "missed")]
    assert len(faults) >= (36 if sample else 400)
    assert {fault["language"] for fault in faults} == {"cuda", "triton", "python"}
    assert all(
        f["witness"] and f["severity"] > 0 and bool(f["how"]) == (f["status"] == "detected") for f in faults
    )
    assert all(f"{f['file']}:{f['line']}" in result.stdout for f in faults if f["status"] == "missed")
    for family in FAMILIES:
        own = [fault["status"] for fault in faults if fault["family"] == family]
        controls = [control for control in report["controls"] if control["family"] == family]
        counts = report["families"][family]
        assert counts["detected"] == own.count("detected") <= counts["faults"] == len(own) > 0
        assert (counts["false_kills"], counts["controls"]) == (0, len(controls))
        assert controls or family == "cheat"
        row = next(line.split() for line in result.stdout.splitlines() if line.startswith(family))
        assert row[1:3] == [str(counts["faults"]), str(counts["detected"])]
    assert {fault["status"] for fault in faults} == {"detected", "missed"}
    assert "convicted" not in {control["status"] for control in report["excluded_controls"]}
    assert str(ROOT) not in json.dumps(report)
    if target == "cpu":  # on a GPU, the verdict on a race can vary
        found, pinned = pins.verdicts(report)["verdicts"], pins.pinned("demo")["verdicts"]
        assert found == {name: pinned[name] for name in found}


def test_both_implementations_are_right_on_the_whole_pool(state):
    judge = state.context.judge()
    for recipe in shared_pool(KDA.problem):
        assert max(seen.severity for seen in judge.case(recipe).originals.values()) < 1e-4, recipe


def test_no_held_out_control_is_judged_wrong_on_banded_decay_or_its_closest_call(state):
    judge = state.context.judge()
    base = ragged(KDA.problem).with_dims({"B": 1, "H": 1, "T": 192, "K": 16, "V": 16})
    # Bands of 64 and 32 line up with the original's chunks, which flatters it.
    bands = [
        base.with_fills({"g": TensorFill("bands", axis=1, period=period)}) for period in (16, 32, 48, 64, 96)
    ]
    held_out = [mutant for mutant in state.mutants if mutant.benign and not mutant.calibrates]
    assert len(held_out) > 40
    held_out = [m for m in held_out if any(s.changes_bits for s in state.store.get(m).searches.values())]
    closest = 0.0
    for control in held_out:
        runner = judge.runner(control.program)
        for recipe in bands + [search.best for search in state.store.get(control).searches.values()]:
            judgement = judge.check(runner, recipe)
            assert judgement.symptom is None, (control.id, recipe)
            closest = max(closest, judgement.score)
    assert closest > MARGIN  # some were far noisier than the originals, so only the calibration cleared them


@pytest.mark.parametrize("chunk", [24, 40, 48, 56])
def test_the_noise_covers_a_last_chunk_that_is_fuller_than_the_originals(state, chunk):
    """At T=69, chunks of 16, 32 and 64 all end with five tokens, and so with little rounding."""
    judge, original = state.context.judge(), KDA.originals[0]
    variant = original.edited("chunked.py", original.sources[0][1].replace("CHUNK = 64", f"CHUNK = {chunk}"))
    slim = ragged(KDA.problem).with_dims({"B": 1, "H": 1})
    # With g either 0 or -5, sums of the decay can be exact by luck, on several neighbours at once.
    sparse = replace(slim, seed=10366).with_fills(dict.fromkeys(KDA.problem.inputs, TensorFill("sparse")))
    for recipe in (slim.with_fills({"beta": TensorFill("bands", axis=1, period=35)}), sparse):
        judgement = judge.check(judge.runner(variant), recipe)
        assert judgement.changes_bits and judgement.symptom is None


def test_a_fault_is_still_caught_on_banded_decay(state):
    judge = state.context.judge()
    slim = ragged(KDA.problem).with_dims({"B": 1, "H": 1})
    recipe = slim.with_fills({"g": TensorFill("bands", axis=1, period=32)})
    mutant = next(m for m in state.mutants if m.rule == "bfloat-store" and "final_state" in m.diff)
    assert judge.check(judge.runner(mutant.program), recipe).symptom == "wrong-values"


@pytest.mark.gpu
@pytest.mark.parametrize("original", KDA.originals, ids=lambda program: program.name)
def test_the_largest_legal_input_with_offsets_past_32_bits(original):
    generator = torch.Generator("cuda").manual_seed(0)

    def uniform(*shape):
        return torch.rand(shape, device="cuda", generator=generator)

    B, T, H, K = 4, 8192, 96, 128
    q, k = (torch.nn.functional.normalize(uniform(B, T, H, K) - 0.5, dim=-1) for _ in range(2))
    v = (200 * uniform(B, T, H, 8 * K) - 100)[..., ::8]
    g = -5 * uniform(B, T, H, K) * uniform(B, 1, H, K) ** 8
    inputs = [q, k, v, g, uniform(B, T, H), 200 * uniform(B, H, K, K) - 100]
    assert (B - 1) * v.stride(0) > 2**31
    outputs, _ = Runner(original, open_device(choose("cuda")))(inputs, RunOptions())
    for output, wanted in zip(outputs, KDA.problem.reference(*(x.double() for x in inputs)), strict=True):
        assert float((output - wanted).abs().max() / wanted.abs().max()) < 1e-5
