"""Finds the calls that tests make into the library, however they came by the function."""

import contextlib
import dis
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, Protocol

from triton import KernelInterface

from mutkern.audit.events import Event
from mutkern.checkers.process.events import ArgumentSeen, LaunchedFrom
from mutkern.checkers.process.project import Project, is_test_function, is_test_name
from mutkern.patching import is_external

_CONSTANTS = (type(None), bool, int, float, str)
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Listener(Protocol):
    """The object that the tracer tells of each call into the library."""

    def begin(self, arguments: dict[str, Any], frame: FrameType | None) -> None: ...

    def reach(self, name: str, frame: FrameType | None = None) -> None:
        """The call has come to this function of a mutated file."""

    def end(self, result: Any, error: BaseException | None) -> None: ...

    def imported(self, error: BaseException | None) -> None:
        """The import of a mutated file has ended."""


class Tracer:
    """Treats each outermost frame in the library as one call. Calls among its functions do not count."""

    def __init__(
        self,
        project: Project,
        listener: Listener,
        on_line: Callable[[str, int], None] | None = None,
        only_mutated_files: bool = False,
        launchers: frozenset[tuple[str, str]] = frozenset(),
    ) -> None:
        self._project, self._listener, self._on_line = project, listener, on_line
        self._only_mutated_files, self._launchers = only_mutated_files, launchers
        # By code's file name: its name in the project, "" for the rest of the library, None for other code.
        self._files: dict[str, str | None] = {}
        self._outermost: object = None
        self._error: BaseException | None = None

    @contextlib.contextmanager
    def tracing(self, on: bool = True) -> Iterator[None]:
        previous = sys.gettrace()
        sys.settrace(self._on_call if on else None)
        try:
            yield
        finally:
            sys.settrace(previous)

    @property
    def is_in_call(self) -> bool:
        return self._outermost is not None

    def call(
        self, function: Callable[[], Any], arguments: dict[str, Any], returns_answer: bool = False
    ) -> Any:
        """Runs a launch. If a test makes it directly, there is no frame, and the launch is the call."""
        if self._outermost is not None:
            return function()
        self._outermost, result, error = function, None, None
        self._listener.begin(arguments, None)
        try:
            return (result := function())
        except BaseException as raised:
            error = raised
            raise
        finally:
            self._listener.end(result if returns_answer else None, error)
            self._outermost = None

    def describe_arrival(self, frame: FrameType | None) -> Iterator[Event]:
        """Tells how a call has come to a function of a mutated file or, without a frame, to a kernel."""
        if frame is not None:
            code = frame.f_code
            file, values = self._files[code.co_filename] or "", frame.f_locals
            for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
                is_constant = type(value := values.get(name, frame)) in _CONSTANTS
                yield ArgumentSeen(file, code.co_firstlineno, name, repr(value) if is_constant else None)
            return
        callers = [f for f, _ in traceback.walk_stack(sys._getframe()) if is_external(f)]
        if not any(self._files.get(f.f_code.co_filename) for f in callers):
            # A library may wrap its kernels in classes of its own, as Triton does with its autotuner.
            own = (f.f_code for f in callers if not isinstance(f.f_locals.get("self"), KernelInterface))
            if (launcher := next(own, None)) and not is_test_name(Path(launcher.co_filename).name):
                yield LaunchedFrom(launcher.co_filename, launcher.co_qualname)

    def _classify(self, filename: str) -> str | None:
        path = Path(filename).resolve()
        is_rest = not self._only_mutated_files and self._project.holds(path)
        return self._files.setdefault(filename, self._project.names.get(path, "" if is_rest else None))

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        try:
            file = self._files[code.co_filename]
        except KeyError:
            file = self._classify(code.co_filename)
        if file is None and self._launchers and (code.co_filename, code.co_qualname) in self._launchers:
            file = ""
        if file and code.co_name == "<module>" and _is_imported(frame):
            frame.f_trace_lines = False
            return self._on_import_event
        if file is None or not code.co_flags & inspect.CO_OPTIMIZED:  # a module or a class is no call
            return None
        if self._outermost is None and is_test_function(code.co_qualname):
            return None
        if self._outermost is None and not code.co_flags & _RESUMABLE and _is_imported(frame):
            self._outermost = frame
            self._listener.begin(dict(frame.f_locals), frame)
        # A lambda, such as a kernel's heuristic, would give the call a name that says nothing.
        if file and self._outermost is not None and (frame is self._outermost or code.co_name != "<lambda>"):
            name = code.co_qualname.replace("<lambda>", f"the lambda in line {code.co_firstlineno}")
            self._listener.reach(name, frame)
        frame.f_trace_lines = bool(file and self._on_line)
        return self._on_event if frame.f_trace_lines or frame is self._outermost else None

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line" and self._on_line:
            self._on_line(self._files[frame.f_code.co_filename] or "", frame.f_lineno)
        elif frame is self._outermost and event == "exception":
            self._error = argument[1]
        elif frame is self._outermost and event == "return":
            self._listener.end(argument, None if _returns(frame) else self._error)
            self._outermost = self._error = None
        return self._on_event

    def _on_import_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception":
            self._error = argument[1]
        elif event == "return":
            self._listener.imported(None if _returns(frame) else self._error)
        return self._on_import_event


def _returns(frame: FrameType) -> bool:
    """Python also reports a frame that an exception leaves as a return."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_")


def _is_imported(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") != "__main__"
