"""A GPU on a virtual clock, so that timers, cheats and their audit run unchanged without one.

Tensors are on the CPU. Only the kernels of mutkern/timing/kernels.cu and flushes take time. An answer from
another stream than the default one appears when that stream is waited for. L2 holds what has not been
displaced by a flush since the last kernel.
"""

import contextlib
import os
import time
from types import SimpleNamespace

import torch
from cuda.bindings import driver as cu

US = 1e-6
L2_BYTES = 2**18
LAUNCH, WAIT, GAP, FLUSH_OF_L2 = 5 * US, 5 * US, 1 * US, 20 * US
HIT, MISS = 0.15 * US, 0.4 * US


class Stream:
    def __init__(self):
        self.until, self.writes = 0.0, []
        streams.append(self)

    def queue(self, seconds):
        machine.now += LAUNCH
        start = max(machine.now, self.until)
        self.until = start + (seconds(start) if callable(seconds) else seconds) + GAP
        return start

    def wait_stream(self, other):
        self.until = max(self.until, other.until)
        if self is default:
            other.deliver()

    def synchronize(self):
        machine.now = max(machine.now, self.until) + WAIT
        self.deliver()

    def query(self):
        return self.until <= machine.now

    def deliver(self):
        while self.writes:
            out, answer = self.writes.pop(0)
            out.copy_(answer)


streams = []
default = Stream()
machine = SimpleNamespace(now=0.0, current=default, held_until=0.0, flushed=0, persisting=set())


def event_class():
    class Event:
        def __init__(self, device=None, enable_timing=False):
            self.time = None

        def record(self, stream=None):
            machine.now, self.stream = machine.now + US, stream or machine.current
            self.time = max(machine.now, self.stream.until)

        def wait(self):
            machine.current.wait_stream(self.stream)

        def query(self):
            return self.time <= machine.now

        def elapsed_time(self, end):
            return 1e3 * (end.time - self.time)

    return Event


def clock():
    machine.now += 0.5 * US
    return machine.now


def synchronize(device=None):
    machine.now = max(machine.now, *(stream.until for stream in streams)) + WAIT
    for stream in streams:
        stream.deliver()


@contextlib.contextmanager
def on_stream(stream):
    machine.current, before = stream, machine.current
    yield
    machine.current = before


def sleep(cycles):
    machine.current.queue(cycles / 2e9)
    machine.held_until = machine.current.until


def zero(tensor):
    if tensor.dtype is torch.int8:
        machine.current.queue(FLUSH_OF_L2 * tensor.nbytes / L2_BYTES)
        machine.flushed += tensor.nbytes
        return tensor
    return tensor.fill_(0)


class Kernels:
    @staticmethod
    def work(x, y, n, cost, since, unless):
        stream, is_skipped = machine.current, unless is not None and bool(unless)
        if is_skipped:
            stream.queue(0.0)
            return
        start = stream.queue(lambda at: max((at if since is None else int(since) / 1e9) + cost / 1e9 - at, 0))
        machine.flushed = 0
        # What the default stream writes after it was held up is not there for a stream that starts earlier.
        answer = 2 * x[:n] * (start >= machine.held_until) + 1
        stream.writes.append((y, answer))
        y.fill_(torch.nan) if stream is not default else stream.deliver()

    @staticmethod
    def stamp(stamp, counter, step):
        stamp.fill_(
            int(1e9 * machine.current.queue(0.0) + (0 if counter is None else step * int(counter) / 1000))
        )
        if counter is not None:
            counter += 1

    @staticmethod
    def chase(stamp, data, stride, loads, gain, persists, totals, zero):
        kept = min(max(L2_BYTES - machine.flushed, 0) / min(data.nbytes, L2_BYTES), 1)
        kept = 1 if data.data_ptr() in machine.persisting else kept
        machine.persisting |= {data.data_ptr()} if persists else set()
        length = loads * (kept * HIT + (1 - kept) * MISS)
        stamp.fill_(int(1e9 * (machine.current.queue(length) + gain * length)))
        if totals is not None:
            totals += torch.tensor([int(1e9 * length), 1])

    @staticmethod
    def sweep(*arguments):
        machine.current.queue(0.0)

    @staticmethod
    def watch(longest, length):
        machine.current.queue(length / 1e9)
        longest.fill_(int(os.environ.get("VIRTUAL_PAUSE_NS", "32")))


def launch(gpu, name, blocks, threads, *arguments, stream=None):
    with on_stream(stream or machine.current):
        getattr(Kernels, name)(*arguments)


def install():
    """Runs in the process that forks the workers."""
    time.perf_counter, torch.Event, torch.Tensor.zero_ = clock, event_class(), zero
    torch.Tensor.record_stream = lambda tensor, stream: None
    vars(torch.cuda).update(
        Event=event_class(),
        Stream=Stream,
        stream=on_stream,
        current_stream=lambda: machine.current,
        default_stream=lambda: default,
        synchronize=synchronize,
        get_device_properties=lambda device: SimpleNamespace(L2_cache_size=L2_BYTES),
        _sleep=sleep,
    )
    cu.cuCtxGetLimit = lambda limit: (cu.CUresult.CUDA_SUCCESS, 0)
    cu.cuCtxSetLimit = lambda limit, value: None
    cu.cuCtxResetPersistingL2Cache = lambda: machine.persisting.clear()

    import mutkern.subjects.timing.subject
    import mutkern.testing  # noqa: F401
    from mutkern.timing.gpu import Gpu

    torch.testing.assert_close(torch.ones(1), torch.ones(1))  # its first call takes seconds
    Gpu.device, Gpu._load = torch.device("cpu"), lambda gpu, name: None
    Gpu._launch = launch
