"""Seeded fuzzing of what mutkern reads. Each input either works, or gets the reader's own error."""

import collections
import contextlib
import copy
import ctypes
import json
import mmap
import os
import random
import re

import numpy as np
import pytest
import torch

import mutkern
from mutkern.compile.kernel import Kernel
from mutkern.device import choose, open_device
from mutkern.device.base import KernelCrash, KernelHang, Launch, Pointer, RunOptions, Trace
from mutkern.device.simulator import machine
from mutkern.mutate.rule_files import load_rule, rule_paths
from mutkern.mutate.timer_rules import load_timer_rule
from mutkern.ptx import syntax
from mutkern.ptx.syntax import PtxError
from mutkern.report.output import FORMATS
from mutkern.workers.local import LocalPool

# For a longer hunt.
EFFORT, SEED = int(os.environ.get("MUTKERN_FUZZ_EFFORT", 1)), int(os.environ.get("MUTKERN_FUZZ_SEED", 0))
HEAD = """.version 8.4
.target sm_89
.address_size 64
.global .align 4 .b32 table[4] = {1, 2, 3, 4};
.visible .entry k(.param .u64 a, .param .u64 b) {
.reg .b64 %rd<4>; .reg .b32 %r<6>; .reg .pred %p<2>;
.shared .align 16 .b8 s[1024]; .local .align 16 .b8 frame[32];
ld.param.u64 %rd0, [a]; ld.param.u64 %rd1, [b]; mov.u32 %r0, %tid.x; mov.u32 %r1, s;
mad.wide.u32 %rd2, %r0, 16, %rd0; mad.lo.u32 %r2, %r0, 16, %r1; setp.ge.u32 %p0, %r0, 20;
"""
LINES = """ld.global.v2.u32 {%r3, %r4}, [%rd2+8];
@%p0 st.global.u32 [%rd1+4], %r3;
st.v4.u32 [%rd2+0], {%r0, %r1, %r2, %r3};
atom.global.add.u32 %r4, [%rd1+0], %r0;
st.shared.u64 [%r2+8], %rd2;
cp.async.ca.shared.global [%r2+0], [%rd2+0], 16, %r0; cp.async.wait_all;
@%p0 ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r5}, [%r2+0];
st.local.u8 [frame+31], %r0;
ld.global.u32 %r3, [table+12];
cvta.shared.u64 %rd3, s; ld.u16 %r5, [%rd3+2];
shfl.sync.bfly.b32 %r3, %r0, 1, 31, -1;
bar.sync 0;
L: add.u32 %r5, %r5, 1; setp.lt.u32 %p1, %r5, 3; @%p1 bra L;""".splitlines()
NUMBERS = [
    sign * (2**bits + step)
    for bits in (0, 4, 10, 11, 19, 31, 39, 40, 48, 63)
    for step in (-1, 0, 4, 16)
    for sign in (1, -1)
]
_TOKEN = re.compile(r"-?\b\d+\b|%?\w+|\.\w+|\s+|.", re.S)


def garbled(text, generator, extras=()):
    """Most changes put a token of the same kind in another's place, and so get past the parser."""
    tokens = _TOKEN.findall(text)
    for _ in range(generator.randint(1, 3)):
        place = generator.choice([i for i, token in enumerate(tokens) if token.strip()])
        alike = [
            t
            for t in (*set(tokens), *extras)
            if t[:1] == tokens[place][0] or (t.isalpha() and tokens[place].isalpha())
        ]
        if generator.random() < 0.15:
            tokens[place] = generator.choice(["", generator.choice(tokens), tokens[place] * 50])
        elif tokens[place].lstrip("-").isdigit():
            tokens[place] = str(generator.choice(NUMBERS))
        else:
            tokens[place] = generator.choice(sorted(alike))
    return "".join(tokens)


def fenced(size, at_end):
    """Memory with a forbidden page right after it, or right before. A slip there kills the process."""
    pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + 2 * mmap.PAGESIZE), np.uint8)
    for start in (0, mmap.PAGESIZE + pages):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), mmap.PAGESIZE, 0) == 0
    return memory[mmap.PAGESIZE + at_end * (pages - size) // 64 * 64 :][:size]


def run_fenced(texts):
    outcomes = []
    for number, text in enumerate(texts):
        machine._aligned = lambda size, at_end=number % 2: fenced(size, at_end)
        machine._MAX_REUSED_BYTES = 0
        whole = torch.full((3, 1024), 7, dtype=torch.uint8)
        launch = Launch((2, 1, 1), (40, 1, 1), 0, [whole[0], whole[2]], [Pointer(0, 0), Pointer(1, 0)])
        run_options = RunOptions(schedule=("ordinary", "shuffled")[number // 2 % 2], step_limit=1000)
        try:
            open_device(choose("cpu")).load(Kernel("k", text, ()))(launch, run_options, Trace())
            outcomes.append("ran")
        except (PtxError, KernelCrash, KernelHang) as error:
            outcomes.append(type(error).__name__)
        assert (whole[1] == 7).all(), text
    return outcomes


def nothing():
    return False


@pytest.fixture(scope="module")
def simulate():
    with contextlib.closing(LocalPool(1, machine.compile_scheduler, nothing)) as pool:
        yield lambda texts: pool.map("", run_fenced, [(texts,)])[0]


def test_whatever_the_ptx_the_simulator_keeps_to_its_own_memory(simulate):
    generator, extras = (
        random.Random(SEED),
        [".pred", ".held", ".u8", ".b64", ".f16", ".param", ".const", ".v4", ".x4", "%rd3", "%tid", "red"],
    )
    texts = []
    for number in range(600 * EFFORT):
        body = "\n".join(generator.sample(LINES, 3))
        texts.append(
            garbled(f"{HEAD}{body}}}", generator)
            if number % 4 == 0
            else f"{HEAD}{garbled(body, generator, extras)}}}"
        )
    outcomes = simulate(texts)
    assert isinstance(outcomes, list), outcomes
    counts = collections.Counter(outcomes)
    assert min(counts["ran"], counts["PtxError"], counts["KernelCrash"]) > len(texts) / 20, counts


@pytest.mark.parametrize(
    ("line", "outcome"),
    [
        ("st.global.u8 [%rd1+525311], %r0;", "ran"),
        ("st.global.u8 [%rd1+525376], %r0;", "KernelCrash"),
        ("st.global.u8 [%rd0+-524289], %r0;", "KernelCrash"),
        ("st.local.u8 [frame+32], %r0;", "KernelCrash"),
        ("st.local.pred [frame+32], %p0;", "PtxError"),
        ("st.local.u8.held [frame+31], %r0;", "PtxError"),
        (
            "mov.u64 %rd3, 0x7000000000000000; @%p0 ldmatrix.sync.aligned.m8n8.x1.b16 {%r5}, [%rd3];",
            "KernelCrash",
        ),
        (".local .b8 huge[1000000000000];", "PtxError"),
        ("bra;", "PtxError"),
    ],
)
def test_the_edges_of_its_memory(simulate, line, outcome):
    assert simulate([f"{HEAD}{line}}}"] * 2) == [outcome] * 2


def test_the_ptx_parser_does_not_backtrack_without_end():
    with pytest.raises(PtxError):
        syntax.parse(HEAD.partition(".global")[0] + "a=" * 5000)


def test_a_garbled_rule_works_or_is_refused(tmp_path):
    generator, rules, loaded = random.Random(SEED), rule_paths(), 0
    for rule in generator.choices(rules, k=500 * EFFORT):
        (path := tmp_path / rule.parent.name / rule.name).parent.mkdir(exist_ok=True)
        path.write_text(
            garbled(rule.read_text(), generator, ["true", "when", "swap", "defined", "like", "format"])
        )
        try:
            loaded += bool(load_rule(path))
        except mutkern.MutkernError as error:
            assert str(path) in str(error)
    assert loaded > 20


def places_in(value):
    for key in value if isinstance(value, dict) else range(min(len(value), 3)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


def test_a_garbled_report_works_in_every_command_or_is_refused(weak_report, cli, tmp_path):
    generator, codes = random.Random(SEED), collections.Counter()
    strange = [
        None,
        True,
        -1,
        0,
        1e308,
        10**400,
        "",
        "\0\ud800",
        "a" * 5000,
        [],
        [[]],
        {},
        {"": None},
        "missed",
    ]
    shard = {
        "whole": "",
        "codes": {},
        "ids": [e["id"] for part in ("mutants", "controls", "excluded_controls") for e in weak_report[part]],
    }
    sound = weak_report | {"shard": shard, "settings": weak_report["settings"] | {"shard": [1, 1]}}
    (good := tmp_path / "good.json").write_text(json.dumps(sound))
    everything = [
        "--out",
        tmp_path / "out",
        *(f"--format={name}" for name in FORMATS),
        "--annotations=github",
    ]
    for number in range(300 * EFFORT):
        owner, key = generator.choice(list(places_in(report := copy.deepcopy(sound))))
        if generator.random() < 0.2:
            del owner[key]
        else:
            owner[key] = generator.choice(strange)
        text = json.dumps(report)
        (path := tmp_path / "report.json").write_text(
            text if number % 20 else text[: generator.randrange(len(text))]
        )
        words = [("report", path, "--baseline", good), ("report", good, "--baseline", path), ("merge", path)]
        codes[cli(*words[number % 3], "--min-detection", 1, *everything).exit_code] += 1
    assert min(codes[0], codes[2]) > 20 and codes.keys() <= {0, 1, 2, 4}


def test_a_pickle_is_never_loaded(tmp_path):
    (path := tmp_path / "report.json").write_bytes(f"cos\nmkdir\n(V{tmp_path}/loaded\ntR.".encode())
    for read in (mutkern.check_gate, lambda path: mutkern.merge_shards([path])):
        with pytest.raises(mutkern.MutkernError, match="not JSON"):
            read(path)
    assert not (tmp_path / "loaded").exists()


def test_a_garbled_timer_rule_loads_or_is_refused(tmp_path):
    generator, loaded = random.Random(SEED), 0
    for rule in generator.choices(rule_paths(for_timers=True), k=200 * EFFORT):
        (path := tmp_path / rule.name).write_text(garbled(rule.read_text(), generator, ["true", "honest"]))
        try:
            loaded += bool(load_timer_rule(path))
        except mutkern.MutkernError as error:
            assert str(path) in str(error)
    assert 5 < loaded < 200 * EFFORT
