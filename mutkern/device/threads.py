"""Follows the threads that launch code starts, to tell whether one is still at work when the call returns."""

import contextlib
import ctypes
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Iterator
from types import FrameType

from mutkern.patching import is_external, package_of, patched
from mutkern.private_api import active_torch_modes, set_active_torch_modes

_HEAD_START_SECONDS = 0.05  # of the caller over a new thread, so that a short one cannot end in time by luck
_GRACE_SECONDS = 0.25  # for a thread that has handed over its result, and has only to end
_COMPILE_SECONDS = 60.0
_POLL_SECONDS = 0.005
_POOLS = ("concurrent", "multiprocessing")

# Each thread of any launch code, and whether it has done work. A worker may serve many calls.
_has_worked = weakref.WeakKeyDictionary[threading.Thread, bool]()


class Threads:
    """The threads of one call."""

    def __init__(self) -> None:
        self.has_unjoined = False
        self._returned = threading.Event()

    def note_work(self) -> bool:
        """Notes that the current thread uses a tensor or launches a kernel. Returns whether it is in time."""
        if (thread := threading.current_thread()) not in _has_worked:
            return True
        _has_worked[thread] = True
        self.has_unjoined |= (is_late := self._returned.is_set())
        return not is_late

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """A context for the call. When it ends, each thread has ended, is idle, or is told to end."""
        start = threading.Thread.start

        def adopt_and_start(thread: threading.Thread) -> None:
            frames = (f for f in _stack(sys._getframe(1)) if package_of(f) not in ("threading", *_POOLS))
            if (starter := next(frames, None)) and _is_users(starter):
                self._adopt(thread)
            start(thread)

        with patched(threading.Thread, start=adopt_and_start):
            try:
                yield
            finally:
                self._returned.set()
                self._settle()

    def _adopt(self, thread: threading.Thread) -> None:
        run, modes = thread.run, active_torch_modes()

        def run_adopted() -> None:
            self._returned.wait(_HEAD_START_SECONDS)
            set_active_torch_modes(modes)  # torch keeps them for each thread
            try:
                run()
            except Exception:
                if self.note_work():  # a late one may fail only because the fake CUDA is gone
                    raise
            finally:
                set_active_torch_modes([])
                del vars(thread)["run"]

        _has_worked[thread], vars(thread)["run"] = False, run_adopted

    def _settle(self) -> None:
        """Waits while launches are still intercepted, so that none reaches another call or the hardware."""
        started, busy = time.monotonic(), {}
        while any(thread.is_alive() for thread in list(_has_worked)):
            time.sleep(_POLL_SECONDS)
            frames = sys._current_frames()
            stacks = {
                t: _stack(frames[t.ident]) for t in list(_has_worked) if t.ident in frames and t.is_alive()
            }
            busy = {thread: stack for thread, stack in stacks.items() if not _is_idle(stack)}
            is_launching = any(map(_is_in_launch, busy.values()))
            if not busy or time.monotonic() - started > (
                _COMPILE_SECONDS if is_launching else _GRACE_SECONDS
            ):
                break
        for thread in busy:
            # One that has worked and is now quiet may be a worker that waits for the next call.
            if thread.is_alive() and (self.has_unjoined or not _has_worked[thread]):
                self.has_unjoined = True
                del _has_worked[thread]
                identity = ctypes.c_ulong(thread.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(identity, ctypes.py_object(SystemExit))


def _stack(innermost: FrameType) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(innermost)]


def _is_users(frame: FrameType) -> bool:
    is_installed = "-packages/" in frame.f_code.co_filename and not package_of(frame).startswith("mutkern_")
    return is_external(frame) and not is_installed and package_of(frame) not in sys.stdlib_module_names


def _is_idle(stack: list[FrameType]) -> bool:
    """Whether a thread waits for a job, in a queue or a pool."""
    packages = set(map(package_of, stack))
    return "queue" in packages or (not packages.isdisjoint(_POOLS) and not any(map(_is_users, stack)))


def _is_in_launch(stack: list[FrameType]) -> bool:
    return any(not is_external(frame) and frame.f_globals is not globals() for frame in stack)
