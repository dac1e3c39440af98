"""Work that has not ended when launch code returns. With a GPU, the streams are torch's real ones."""

import contextlib
import functools
import textwrap
from pathlib import Path

import pytest
import small_kernels
import torch

from mutkern.corpus.program import Program
from mutkern.device import any_broken, choose, open_device
from mutkern.device.base import RunOptions
from mutkern.device.runner import Runner
from mutkern.device.streams import can_follow
from mutkern.witness.context import warm_up
from mutkern.workers.local import LocalPool

TRACKED = RunOptions(sanitize=True, tracks_streams=True)
SOURCE = """
import queue, threading, time, torch, triton, triton.language as tl
from concurrent.futures import ThreadPoolExecutor
from torch.cuda import synchronize
pool, jobs, early = ThreadPoolExecutor(2), queue.Queue(), torch.cuda.Stream()
@triton.jit
def k(x, y):
    t = tl.arange(0, 64)
    tl.store(y + t, 2 * tl.load(x + t))
def serve():
    while True:
        jobs.get()()
        jobs.task_done()
server = threading.Thread(target=serve, daemon=True)
def kernel(x):
    y, main, a, b = torch.empty_like(x), torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()
    a.wait_stream(main), b.wait_stream(main), early.wait_stream(main)
    def work(stream=None):
        assert x.is_cuda
        with torch.cuda.stream(stream):
            k[(1,)](x, y)
{}
    return y
"""


def program_with(body):
    if isinstance(body, Program):
        return body
    return Program(Path(), (("k.py", SOURCE.format(textwrap.indent(body, "    "))),), is_external=True)


def calls(target, programs, run_options):
    """Whether each call's answer is right, whether it is flagged, and its launches."""
    x, found = torch.arange(64.0), []
    runners = {program: Runner(program, open_device(target)) for program in programs}
    for program in programs:
        y, trace = runners[program]([x], run_options)
        found.append((torch.equal(y, 2 * x), trace.unjoined, trace.launches))
    return found


@pytest.fixture(scope="module")
def run(device):
    target = choose(device)
    with contextlib.closing(LocalPool(1, functools.partial(warm_up, target), any_broken)) as pool:
        yield lambda *bodies, options=TRACKED: pool.map(
            "", calls, [(target, [program_with(body) for body in bodies], options)]
        )[0]


@pytest.mark.parametrize(
    "body",
    [
        "work()",
        "work(main)",
        "work(a); main.wait_stream(a)",
        "work(early); torch.cuda.current_stream().wait_stream(early)",
        "work(a); main.wait_event(a.record_event())",
        "work(a); e = torch.cuda.Event(); e.record(stream=a); e.wait()",
        "work(a); a.record_event().synchronize()",
        "work(a); a.synchronize()",
        "work(a); torch.cuda.synchronize()",
        "work(a); synchronize()",
        "work(a); b.wait_stream(a); main.wait_stream(b)",
        "work(a); b.wait_stream(a); b.synchronize()",
        "work(a)\nwhile not a.query(): pass",
        "with torch.cuda.stream(a): work(); y.sum().item()",
        "with torch.cuda.stream(a): work(); y.to('cpu')",
        "with torch.cuda.stream(a): work(); e = a.record_event(); y.t(); y.new_empty(1)\ne.wait()",
        "t = threading.Thread(target=work); t.start(); t.join()",
        "e = threading.Event(); threading.Thread(target=lambda: (work(), e.set())).start(); e.wait()",
        "pool.submit(work).result()",
        "server.is_alive() or server.start(); jobs.put(work); jobs.join()",
    ],
)
def test_code_that_waits_for_its_work_is_not_flagged(run, body):
    assert run(body, body) == [(True, False, 1)] * 2


@pytest.mark.parametrize(
    "body",
    [
        "work(a)",
        "work(early)",
        "with a: work()",
        "work(a); a.wait_stream(main)",
        "work(a); main.wait_stream(b); b.synchronize(); main.synchronize()",
        "e = a.record_event(); work(a); main.wait_event(e)",
        "work(a); main.wait_stream(b); b.wait_stream(a)",
        "work(a); work(b); main.wait_stream(a)",
        "work(a); synchronize(); work(a)",
        "with torch.cuda.stream(a): y = 2 * x",
        "threading.Thread(target=work).start()",
        "threading.Thread(target=lambda: y.copy_(2 * x)).start()",
        "threading.Timer(0.1, work).start()",
        "pool.submit(work)",
    ],
)
def test_code_that_returns_early_is_flagged_and_the_next_call_is_not(run, body):
    first, second = run(body, "work()")
    assert first[1] and second == (True, False, 1)


def test_a_thread_that_outlives_its_call_launches_nothing_in_the_next(run):
    first, second = run("threading.Timer(0.5, work).start()", "time.sleep(0.6); work()")
    assert (first, second) == ((False, True, 0), (True, False, 1))


def test_nothing_is_tracked_unless_it_is_asked_for(run):
    assert run("work(a)", options=RunOptions(sanitize=True)) == [(True, False, 1)]


def test_skipped_kernels_are_counted_but_not_run(run):
    assert run("work(); work()", options=RunOptions(skips_kernels=True)) == [(False, False, 2)]


def test_a_cuda_kernel_on_another_stream_is_flagged(run):
    program = small_kernels.cuda("y[t] = 2 * x[t];")
    text = program.sources[0][1].replace(
        "mutkern.l", "with torch.cuda.stream(torch.cuda.Stream()): mutkern.l"
    )
    assert run(program.edited("k.py", text), program) == [(True, True, 1), (True, False, 1)]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("k<<<1, 32, 0, at::cuda::getCurrentCUDAStream()>>>(x);", True),
        ("k<<<1, 32>>>(x);", False),
        ("k<<<1, 32, 0, at::cuda::getCurrentCUDAStream()>>>(x); cudaDeviceSynchronize();", False),
        ("auto s = at::cuda::getCurrentCUDAStream(); k<<<1, 32, 0, s>>>(x); s.synchronize();", False),
    ],
)
def test_streams_are_not_judged_where_cpp_code_may_wait_or_choose_its_own(code, expected):
    assert can_follow(Program(Path(), (("k.py", code),))) == expected
