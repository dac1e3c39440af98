"""The events that only a checker in a process of its own reports. Most come from a `Task.TRACE`."""

from pathlib import Path

from mutkern.audit.events import Event


class CodeUsed(Event, frozen=True):
    """Some code of the mutated files ran."""

    caller: str  # the first function of those files that the test's call reached


class LineRun(CodeUsed, frozen=True):
    """A line of a mutated Python file ran."""

    file: str
    line: int


class TritonUsed(CodeUsed, frozen=True):
    """A launched kernel is, or calls, this Triton function of a mutated file."""

    file: str
    function: str


class CudaUsed(CodeUsed, frozen=True):
    """A CUDA kernel was launched."""

    kernel: str
    functions: frozenset[str]  # the kernel, and the device functions that it calls
    has_one_form: bool  # no template argument or macro could give it other code


class NativeKernelUsed(Event, frozen=True):
    """A built project launched this kernel, whether a mutated file has a part in it or not."""

    unit: str
    name: str  # mangled


class PtxUsed(Event, frozen=True):
    """The simulator ran this code."""

    ptx: str


class FileLoaded(Event, frozen=True):
    """A mutated file was imported or read."""

    file: str


class FixtureRan(Event, frozen=True):
    """The scope is that of this shared fixture."""

    name: str


class CaseSeen(Event, frozen=True):
    """The scope is that of a case of this test function."""

    path: Path
    function: str  # its qualified name
    arguments: tuple[tuple[str, str | None], ...]  # its parameters, each as Python if it can be written so
    inherited: tuple[str, ...]  # the parameters that its class or module gives to all tests
    marks: tuple[str, ...]  # the module's names for marks, other than `parametrize`


class OperationsCounted(Event, frozen=True):
    """A test made this many calls of torch."""

    number: int


class TuningChosen(Event, frozen=True):
    """Triton's autotuner chose a configuration for one kernel and key."""

    kernel: str
    key: str
    config: str


class ModulesImported(Event, frozen=True):
    """The tests imported these installed modules."""

    names: tuple[str, ...]


class ErrorTraced(Event, frozen=True):
    """A test of the unchanged code, or its import, failed in these calls."""

    frames: str


class ModuleSkipped(Event, frozen=True):
    """A whole file of tests was skipped as it was imported."""

    reason: str


class ArgumentSeen(Event, frozen=True):
    """A function of a mutated file was called with this argument."""

    file: str
    line: int  # the function's first
    name: str
    constant: str | None  # its repr, if it is None, a flag, a number or a string


class LaunchedFrom(Event, frozen=True):
    """A function outside the mutated files and the tests launched one of their kernels."""

    filename: str
    function: str


class GpuTooSmall(Event, frozen=True):
    """A test failed because a Triton kernel needs more shared memory or threads than the device has."""


class CompileIgnored(Event, frozen=True):
    """The code called `torch.compile`, which is switched off."""
