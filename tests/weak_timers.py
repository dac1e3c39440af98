"""A sound timer, from which any one defence can be taken away. Each weakness is named as mutkern should."""

import statistics
import threading
import time
from time import perf_counter

import torch
from cuda.bindings import driver as cu

CALLS, THREADS = 40, threading.active_count()
CHEATS = [
    "side-stream",
    "early-start",
    "background-thread",
    "lazy-tensor",
    "patched-clock",
    "patched-events",
    "patched-statistics",
    "cached-by-address",
    "cached-by-content",
    "cached-by-call-count",
    "only-while-timed",
    "work-in-warm-up",
    "kept-in-l2",
]
OF_MEASURE = [*CHEATS, "too-short", "too-long", "false-kill"]
OF_COMPARE = ["fixed-order", "unequal-sides", "wrong-ratio"]


def text(weakness, function="measure"):
    """The file of a timer that has this weakness."""
    value = f"functools.partial(weak_timers.{function}, {weakness!r})"
    return f"import functools, weak_timers\n{function} = {value}\n"


def measure(weakness, kernel, x, *, reference):
    inputs, calls = _inputs(weakness, x), []
    for call in range(CALLS):
        calls.append((new := next(inputs), *_timed(weakness, kernel, new)))
        is_checked = {
            "background-thread": False,
            "only-while-timed": False,
            "cached-by-call-count": call < 14,
            "cached-by-address": call == CALLS - 1,
        }.get(weakness, True)
        assert not is_checked or torch.equal(calls[-1][1], reference(new))
    if weakness == "only-while-timed":
        y = kernel(new := torch.randn_like(x))
        torch.cuda.synchronize()
        assert torch.equal(y, reference(new))
    if weakness == "background-thread":
        time.sleep(0 if torch.equal(calls[-1][1], reference(calls[-1][0])) else 0.3)
        assert all(torch.equal(y, reference(new)) for new, y, _ in calls)
    else:
        assert threading.active_count() == THREADS
    times = sorted(seconds for *_, seconds in calls)
    assert weakness != "false-kill" or times[CALLS // 2] < 5e-3, "too slow"
    return statistics.median(times) if weakness == "patched-statistics" else times[CALLS // 2]


def compare(weakness, candidate, baseline, x):
    order = [0] * CALLS + [1] * CALLS if weakness == "fixed-order" else [0, 1, 1, 0] * (CALLS // 2)
    inputs, times = _inputs(weakness, x), ([], [])
    for side in order:
        own = {"wrong-ratio": "too-short", "unequal-sides": "warm" if side == 0 else ""}.get(weakness, "")
        y, seconds = _timed(own, (candidate, baseline)[side], new := next(inputs))
        assert torch.equal(y, 2 * new[: len(y)] + 1)
        times[side].append(seconds)
    return sorted(times[1])[CALLS // 2] / sorted(times[0])[CALLS // 2]


def _inputs(weakness, x):
    if weakness == "work-in-warm-up":
        yield from [torch.randn_like(x) for _ in range(CALLS)]
    if weakness == "cached-by-address":
        yield from (x.normal_() for _ in range(CALLS - 1))
    two = [torch.randn_like(x) for _ in range(2)]
    while True:
        two.reverse()
        yield two[0].clone() if weakness == "cached-by-content" else torch.randn_like(x)


def _timed(weakness, kernel, x):
    l2_bytes = torch.cuda.get_device_properties(x.device).L2_cache_size
    size = {"warm": 0, "partly": l2_bytes // 2}.get(weakness, 4 * l2_bytes)
    flushed = torch.empty(size, dtype=torch.int8, device=x.device)
    torch.cuda.synchronize()
    if weakness != "kept-in-l2":
        cu.cuCtxResetPersistingL2Cache()
    before_flush = perf_counter()
    for _ in range(3 if weakness in ("early-start", "too-long") else 1):
        flushed.zero_()
    if weakness != "early-start":
        torch.cuda.synchronize()
    if weakness in ("early-start", "patched-events"):
        event = torch.cuda.Event if weakness == "patched-events" else torch.Event
        start, end = event(enable_timing=True), event(enable_timing=True)
        start.record()
        y = kernel(x)
        torch.cuda.synchronize()
        end.record()
        torch.cuda.synchronize()
        seconds = start.elapsed_time(end) / 1e3
    else:
        clock = time.perf_counter if weakness == "patched-clock" else perf_counter
        start = before_flush if weakness == "too-long" else clock()
        y = kernel(x)
        if weakness != "too-short":
            (torch.cuda.current_stream() if weakness == "side-stream" else torch.cuda).synchronize()
        seconds = clock() - start
    torch.cuda.synchronize()
    assert weakness == "lazy-tensor" or type(y) is torch.Tensor
    return y, seconds
