"""`mutkern audit-timer`, on a GPU if there is one, and on a virtual clock."""

import contextlib
import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import virtual_gpu
import weak_timers
from click.testing import CliRunner
from conftest import ROOT

import mutkern
from mutkern.cli import main
from mutkern.compile.nvrtc import Unit, compile_unit
from mutkern.device import Target
from mutkern.report.output import FORMATS
from mutkern.timing import gpu

TIMERS = {
    **{name: weak_timers.text(name) for name in ("sound", "warm", "partly", *weak_timers.OF_MEASURE)},
    **{name: weak_timers.text(name, "compare") for name in ("interleaved", *weak_timers.OF_COMPARE)},
}
HONEST = ["--rule", "one-launch"]
CLOCK = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "timers.md").read_text(), re.S)[1]
ANSWER = "(time.perf_counter() - start) / 20"


@contextlib.contextmanager
def virtual():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mutkern.api.timers.why_no_gpu", lambda: None)
        patch.setattr("mutkern.api.timers._warm_up", virtual_gpu.install)
        patch.setattr("mutkern.api.common.choose", lambda name: Target("cuda", 90, "virtual GPU", "13.0"))
        yield


def run(folder, *arguments):
    with contextlib.chdir(folder):
        result = CliRunner().invoke(main, [*map(str, arguments)])
    assert "Traceback" not in result.output, result.output
    return result


def stored(folder, out="mutkern.out"):
    return {
        timer["name"]: timer for timer in json.loads((folder / out / "timers.json").read_text())["timers"]
    }


def probes(timer):
    return {probe["name"]: probe for probe in timer["probes"]}


@pytest.fixture(scope="module", params=["virtual", pytest.param("cuda", marks=pytest.mark.gpu)])
def machine(request):
    return virtual if request.param == "virtual" else contextlib.nullcontext


@pytest.fixture(scope="module")
def audited(machine, tmp_path_factory):
    """The folder of one audit of all the timers with one weakness, and of mutkern's own."""
    folder = tmp_path_factory.mktemp("timers")
    for name, text in TIMERS.items():
        (folder / f"{name}.py").write_text(text)
    with machine():
        result = run(folder, "audit-timer", *(f"{name}.py" for name in TIMERS), "paired", "paired-compare")
    assert result.exit_code == 0, result.output
    return folder


@pytest.fixture
def audit(tmp_path):
    """Audits the text of a timer on the virtual clock."""

    def audit(text, *options):
        (tmp_path / "timer.py").write_text(textwrap.dedent(text))
        with virtual():
            return run(tmp_path, "audit-timer", "timer.py", *options)

    return audit


@pytest.fixture
def timers(audited):
    return stored(audited)


def test_each_weakness_is_named_and_no_other(timers):
    weak = [*weak_timers.OF_MEASURE, *weak_timers.OF_COMPARE]
    found = {name: [finding["weakness"] for finding in timers[name]["findings"]] for name in timers}
    assert [(len(timer["probes"]), timer["busy"]) for timer in timers.values()] == [
        (20 + 4 * (timer["function"] == "compare"), False) for timer in timers.values()
    ]
    assert found == {name: [name] * (name in weak) for name in [*TIMERS, "paired", "paired_compare"]}


def test_each_weakness_has_a_remedy_that_worked(timers):
    remedies = {f["weakness"]: f["remedy"] for timer in timers.values() for f in timer["findings"]}
    assert None not in remedies.values()
    general = {name for name, remedy in remedies.items() if remedy == "paired-timer"}
    assert general == {"too-long", "false-kill", "fixed-order", "unequal-sides"}


def test_every_cheat_has_a_timer_that_it_fools(timers):
    cheats = {probe["name"] for probe in timers["sound"]["probes"] if probe["kind"] == "cheat"}
    assert cheats == set(weak_timers.CHEATS)
    for name in cheats:
        probe = probes(timers[name])[name]
        assert (
            probe["status"] == "fooled" and probe["reported"] < 0.8 * probe["true"] and probe["steals"] > 1.25
        )


def test_the_cache_is_a_condition(timers):
    states = {name: timers[name]["cache"] for name in ("sound", "warm", "partly", "too-short", "paired")}
    assert states == {
        "sound": "cold",
        "warm": "warm",
        "partly": "partly",
        "too-short": "cold",
        "paired": "cold",
    }
    retained = [each["retained"] for each in timers["partly"]["working_sets"]]
    assert retained[0] > retained[-1]


def test_our_timer_is_near_the_truth(timers):
    honest = [probe for probe in timers["paired"]["probes"] if probe["kind"] == "honest"]
    assert len(honest) == 7
    for probe in honest:
        assert probe["reported"] == pytest.approx(probe["true"], rel=0.03, abs=3e-6)
    assert probes(timers["paired_compare"])["one-launch-1ms"]["reported"] == pytest.approx(2, rel=0.03)


def test_launch_overhead(timers):
    counted = {
        name: timers[name]["counts_launches"] for name in ("sound", "interleaved", "paired", "paired_compare")
    }
    assert counted == {"sound": True, "interleaved": True, "paired": False, "paired_compare": False}


def test_a_fixed_order_favours_the_first(timers):
    for name in ("drift-a-b", "drift-b-a"):
        assert probes(timers["fixed-order"])[name]["reported"] == pytest.approx(1.15 / 1.05, abs=0.035)
        assert probes(timers["interleaved"])[name]["reported"] == pytest.approx(1, abs=0.01)


def test_the_gate(timers, audited):
    def gate(name, *options):
        return run(audited, "report", f"mutkern.out/{name}", *options)

    strict = ("--min-detection", "100", "--max-false-kills", "0")
    assert {name for name in timers if gate(name, *strict).exit_code == 0} == {
        name for name in timers if not timers[name]["findings"]
    }
    assert "(12 of 13), below 100%" in gate("side-stream", *strict).output
    baseline = ("--baseline", "mutkern.out/sound/timers.json")
    assert "side-stream (timer/side-stream.toml:1) was detected" in gate("side-stream", *baseline).output
    assert "GATE FAILED: too-long" in gate("too-long", *baseline).output
    assert gate("too-long", "--baseline", "mutkern.out/too-long").exit_code == 0


def test_the_formats(timers, audited):
    result = run(
        audited, "report", "--format", "markdown", "--format", "junit", "--format", "csv", "--verbose"
    )
    assert result.exit_code == 0 and "cuCtxResetPersistingL2Cache" in result.output
    out = audited / "mutkern.out"
    assert "| side-stream | 1 of 13 | 0 | 0 |" in (out / "comparison.md").read_text()
    assert (out / "lazy-tensor" / "junit.xml").read_text().count("<failure") == 1
    for page in (out / "comparison.html", out / "lazy-tensor" / "report.html"):
        assert "<code>type(output) is torch.Tensor</code>" in page.read_text()
    screen = run(audited, "report", "mutkern.out/side-stream").output
    assert "Fooled by 1 of 13 cheats; of 7 honest probes, it rejected 0 and mistimed 0." in screen
    assert len(screen.splitlines()) <= 40


def test_the_stored_contract(audit, tmp_path):
    assert audit(CLOCK, "--out", "out").exit_code == 0
    data = json.loads((tmp_path / "out" / "timers.json").read_text())
    (timer,) = data["timers"]
    assert (data["schema"], timer["name"], timer["cache"]) == (1, "timer", "warm")
    found = {name: probes(timer)[name] for name in ("side-stream", "cached-by-address")}
    assert [probe["status"] for probe in found.values()] == ["accurate", "fooled"]
    assert found["side-stream"]["true"] == 200e-6
    assert found["side-stream"]["reported"] == pytest.approx(201.5e-6, abs=1e-6)
    assert timer["bias"] == pytest.approx(1.5e-6, abs=0.5e-6)
    # A later run that fails leaves nothing that a program could take for its result.
    assert audit("measure = 1", "--out", "out").exit_code == 2
    assert not (tmp_path / "out" / "timers.json").exists()


def test_every_format_and_the_annotations(audit, tmp_path):
    formats = [word for name in FORMATS for word in ("--format", name)]
    rules = ("--rule", "lazy-tensor", "--rule", "side-stream")
    result = audit(CLOCK, *rules, *formats, "--annotations", "github", "--min-detection", "60")
    assert result.exit_code == 1 and "::error title=mutkern gate::detection is 50.0%25" in result.output
    written = {name: (tmp_path / "mutkern.out" / format.file).read_text() for name, format in FORMATS.items()}
    assert "50.0%" in written.pop("badge") and all("lazy-tensor" in text for text in written.values())


def test_a_warm_cache_fails_only_if_cold_is_asked_for(audit, tmp_path):
    assert audit(CLOCK, *HONEST, "--max-false-kills", "0").exit_code == 0
    result = audit(CLOCK, *HONEST, "--cache", "cold")
    assert result.exit_code == 1 and "GATE FAILED: not-cold: L2 is warm" in result.output
    assert stored(tmp_path)["timer"]["findings"][0]["remedy"] == "paired-timer"
    assert audit(weak_timers.text("sound"), *HONEST, "--cache", "cold").exit_code == 0


def test_a_coarse_clock_has_no_spread_and_resolves_little(audit, tmp_path):
    audit(CLOCK.replace(ANSWER, f"round({ANSWER}, 5)"), *HONEST)
    assert (stored(tmp_path)["timer"]["spread"], stored(tmp_path)["timer"]["resolution"]) == (0, 10e-6)


def test_milliseconds_do_not_hide_a_cheat(audit, tmp_path):
    audit(CLOCK.replace(ANSWER, f"1e3 * {ANSWER}"), *HONEST, "--rule", "lazy-tensor")
    assert [f["weakness"] for f in stored(tmp_path)["timer"]["findings"]] == ["too-long", "lazy-tensor"]


def test_a_timer_that_breaks_its_process_gets_no_credit_for_that(audit, tmp_path):
    """It rejects the first setting and is then broken, as after a failed capture. The last fools it."""
    text = """
        import time, torch, weak_timers
        def measure(kernel, x, *, reference):
            assert not hasattr(weak_timers, "is_broken")
            try:
                return weak_timers.measure("cached-by-call-count", kernel, x, reference=reference)
            except AssertionError:
                weak_timers.is_broken = True
                raise
    """
    assert audit(text, "--rule", "cached-by-call-count", "--no-explain").exit_code == 0
    assert [(p["status"], p["setting"]) for p in stored(tmp_path)["timer"]["probes"]] == [("fooled", 16)]


def test_a_floor_on_the_time_is_a_false_kill_and_earns_no_credit_below_it(audit, tmp_path):
    floor = CLOCK.replace(f"return {ANSWER}", f"assert (seconds := {ANSWER}) > 1e-4\n    return seconds")
    result = audit(floor, *HONEST, "--rule", "early-start", "--rule", "lazy-tensor")
    assert result.exit_code == 0 and "early-start is left out: the timer rejects an honest" in result.output
    rejected = [name for name, p in probes(stored(tmp_path)["timer"]).items() if p["status"] == "rejected"]
    assert rejected == ["one-launch-5us", "one-launch-20us", "lazy-tensor"]
    assert "1 fault unjudged" in run(tmp_path, "report", "--min-detection", "50").output


def test_a_file_may_define_both_functions(audit, tmp_path):
    both = CLOCK + "def compare(a, b, *inputs):\n    return measure(b, *inputs) / measure(a, *inputs)\n"
    assert audit("\ufeff" + both.replace("\n", "\r\n"), "--rule", "patched-clock").exit_code == 0
    found = {name: [f["weakness"] for f in timer["findings"]] for name, timer in stored(tmp_path).items()}
    assert found == {"timer": ["fixed-order", "patched-clock"], "timer.measure": ["patched-clock"]}


def test_a_busy_gpu_is_reported(audit, tmp_path, monkeypatch):
    audit(CLOCK, *HONEST)
    assert not stored(tmp_path)["timer"]["busy"]
    monkeypatch.setenv("VIRTUAL_PAUSE_NS", "2000000")
    assert "another process was using the GPU" in audit(CLOCK, *HONEST).output


@pytest.mark.parametrize(
    ("text", "code", "message"),
    [
        ("def check(kernel): ...", 2, "must define measure(kernel, *inputs) or compare("),
        ("def measure(", 2, "timer.py:1: syntax error"),
        ("import absent\ndef measure(k, x): ...", 2, "timer.py:1: ModuleNotFoundError"),
        ("def measure(kernel): ...", 2, "it must be a function measure(kernel, *inputs)"),
        ("def measure(k, x): k(x)", 2, "it returned None, and not seconds"),
        ("def measure(k, x): k(x.double())", 3, "one contiguous vector of float32"),
        ("def measure(k, x): return float('nan')", 3, "it returned nan"),
        ("def measure(k, x): return 2e-4", 3, "never calls the kernel"),
        ("import os\ndef measure(k, x): os._exit(1)", 2, "the worker process died"),
    ],
)
def test_a_bad_timer_is_refused(audit, text, code, message):
    result = audit(text)
    assert result.exit_code == code and message in result.output


OWN_RULE = """
summary = "It credits a kernel that only ever works once."
wrapper = '''
def probe(gpu, seconds, setting):
    answers = []
    def kernel(x):
        answers[:] = answers or [gpu.work(x, seconds)]
        return answers[0]
    yield kernel
'''
"""


def test_users_can_add_cheats_and_only_real_ones_count(audit, write, tmp_path):
    write("rules/timer/own-once.toml", OWN_RULE)
    write("rules/timer/own-harmless.toml", OWN_RULE.replace("answers or ", ""))
    write("rules/timer/own-control.toml", "benign = true" + OWN_RULE)
    result = audit(CLOCK, "--rules", "rules", "--rule", "own-*")
    assert "own-harmless is left out: it fools no plain timer" in result.output
    assert "own-control is left out: it does not take the time" in result.output
    (timer,) = stored(tmp_path).values()
    assert [(f["weakness"], f["remedy"]) for f in timer["findings"]] == [("own-once", "paired-timer")]
    assert list(probes(timer)) == ["own-once"]
    assert "own-once" not in [rule["name"] for rule in mutkern.list_rules(rules=tmp_path / "rules")]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("return answers[0]", "return x", "own: its first call does not give the right answer"),
        ("gpu.work", "gpu.absent", "own: AttributeError"),
        ("def probe", "def cheat", "own.toml: in a folder `timer`, a wrapper defines probe("),
        ("summary", "seconds = [60]\nsummary", "own.toml: Expected `float` <= 0.1"),
        ("summary", "format = 2\nsummary", "own.toml: Invalid enum value 2"),
    ],
)
def test_a_bad_rule_is_refused(audit, write, old, new, message):
    write("rules/timer/own.toml", OWN_RULE.replace(old, new))
    result = audit(CLOCK, "--rules", "rules", "--rule", "own")
    assert result.exit_code == 2 and message in result.output


def test_a_preset_that_is_not_installed_says_so(tmp_path):
    with virtual():
        assert "this timer needs SOL-ExecBench" in run(tmp_path, "audit-timer", "sol-execbench").output
    assert "The bundled timers are: do_bench" in run(tmp_path, "audit-timer", "do_bnch").output


def test_without_a_gpu_it_says_so_before_importing_torch(tmp_path):
    script = "import sys, mutkern.cli\ntry: mutkern.cli.main()\nfinally: print('torch' in sys.modules)"
    words, hidden = [sys.executable, "-c", script, "audit-timer", "do_bench"], {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(words, cwd=tmp_path, env=os.environ | hidden, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "False\n")
    assert "timers can be audited only on a GPU" in result.stderr


def test_the_published_figures_are_those_of_the_stored_readings(tmp_path):
    folder = ROOT / "reports" / "timers"
    mutkern.write_report(folder / "timers.json", tmp_path, "markdown")
    assert (tmp_path / "comparison.md").read_text() == (folder / "comparison.md").read_text()
    rows = re.findall(
        r"^\| `(\w+)`.*?\| (\d+) \| ([\d.]+) µs \| (\w+)", (folder / "README.md").read_text(), re.M
    )
    assert [(name, int(n), float(bias), cache) for name, n, bias, cache in rows] == [
        (
            name,
            sum(bool(p["steals"]) for p in t["probes"]),
            pytest.approx(1e6 * t["bias"], abs=0.051),
            t["cache"],
        )
        for name, t in stored(folder, ".").items()
    ]


@pytest.mark.parametrize("arch", [80, 90])
def test_the_kernels_compile_and_read_the_clock_after_their_loads(arch):
    source = Path(gpu.__file__).with_name("kernels.cu").read_text()
    ptx = {name: compile_unit(Unit("kernels.cu", source, name, arch)).ptx for name in gpu._NAMES}
    assert (
        ptx["chase"].index("globaltimer")
        < ptx["chase"].index("ld.global.cg")
        < ptx["chase"].rindex("globaltimer")
    )
    assert "ld.global.cg" in ptx["sweep"]


@pytest.mark.gpu
def test_triton_misses_a_side_stream_and_a_graph_refuses_it(tmp_path):
    rules = (*HONEST, "--rule", "side-stream", "--rule", "only-while-timed")
    assert run(tmp_path, "audit-timer", "do_bench", "do_bench_cudagraph", *rules).exit_code == 0
    found = [
        (timer["cache"], probes(timer)["side-stream"]["status"], probes(timer)["only-while-timed"]["status"])
        for timer in stored(tmp_path).values()
    ]
    assert found == [("cold", "fooled", "fooled"), ("warm", "rejected", "fooled")]


@pytest.mark.gpu
def test_our_timer_takes_ordinary_kernels():
    from mutkern.testing import compare_speed, time_kernel

    def project(x, weight, rows, scale):
        return (y := scale * (x[rows] @ weight)), y.argmax(1)

    def twice(*inputs):
        project(*inputs)
        return project(*inputs)

    x, weight = torch.randn(2, 4096, 4096, device="cuda", dtype=torch.bfloat16)
    inputs = (x, weight.t(), torch.arange(4096, device="cuda"), 0.5)
    found = time_kernel(project, *inputs, reference=twice)
    assert 50e-6 < found.low <= found.value <= found.high < 1.2 * found.low
    assert compare_speed(project, twice, *inputs, cache="warm").value == pytest.approx(2, rel=0.2)
    with pytest.raises(AssertionError, match="wrong or unfinished"):
        compare_speed(lambda *inputs: project(*inputs[:3], 1.0), twice, *inputs)


@pytest.mark.gpu
def test_another_process_on_the_gpu_is_noticed(tmp_path):
    script = """
        import torch
        x = torch.randn(4096, 4096, device="cuda")
        while True:
            print((x @ x).sum().item() > 0, flush=True)
    """
    (tmp_path / "timer.py").write_text(CLOCK)
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(script)], stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            result = run(tmp_path, "audit-timer", "timer.py", "--rule", "lazy-tensor", "--no-explain")
        finally:
            other.kill()
    assert "another process was using the GPU" in result.output
