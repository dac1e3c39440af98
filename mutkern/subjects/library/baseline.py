"""Runs the tests on the unchanged library, to learn which pass and what each of them reaches."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from mutkern.audit.checker import Task, Trial
from mutkern.audit.events import (
    NO_TEST,
    CannotJudge,
    Events,
    FileUsed,
    LoadFailed,
    Outcome,
    TestEnded,
    TestsCollected,
    VariantFailed,
)
from mutkern.audit.trials import Trials
from mutkern.checkers.process.events import (
    ArgumentSeen,
    CodeUsed,
    CompileIgnored,
    CudaUsed,
    ErrorTraced,
    FileLoaded,
    GpuTooSmall,
    LaunchedFrom,
    LineRun,
    ModulesImported,
    ModuleSkipped,
    TritonUsed,
    TuningChosen,
)
from mutkern.checkers.process.preload import preload
from mutkern.checkers.process.project import Project
from mutkern.errors import BaselineError, IncompleteError, MutkernError
from mutkern.mutate.mutants import Mutant
from mutkern.report.schema import UnreachedKernel
from mutkern.subjects.library.optional_arguments import unpassed_arguments
from mutkern.subjects.library.reach import Reach, Test
from mutkern.subjects.library.sources import has_cuda, kernels_of
from mutkern.words import count
from mutkern.workers.local import LocalPool

E = TypeVar("E", bound=CodeUsed)
_ON_THE_CPU = ". If it passes on a GPU: in the simulator, torch has the CPU's rounding and random numbers"
_NEWER_GPUS = (90, 100)


class NeedsNvcc(Exception):
    """The library builds itself, and its kernels can be reached only in its own binaries."""


class Baseline:
    """Raises unless some test reaches the mutated files, and all that do so pass.

    `trial` is the pattern for every later trial: it has the autotuner's choices, and the expected errors.
    """

    stops_at_jit = True

    def __init__(self, trials: Trials, trial: Trial) -> None:
        self.narrowed: dict[Mutant, list[Test]] = {}  # to the tests that launch a kernel which it changes
        self._trials, self.trial, self._kernels = trials, trial, kernels_of(trial.original)
        self._run_tests()
        if self._wants_newer_gpu() and trial.target.device == "cpu" and not trial.target.capability:
            self._try_newer_gpus()
        trial, trace = self.trial, self.trace
        self._reach = Reach(trace, self.tests)
        self.files = sorted({used.path for used in trace.of(FileUsed)})
        self.launchers = frozenset((event.filename, event.function) for event in trace.of(LaunchedFrom))
        self.unpassed_arguments = unpassed_arguments(trial.original, trace.of(ArgumentSeen))
        self._require_usable()
        self._preload(trace)
        tuning: dict[str, dict[str, str]] = {}
        for choice in trace.of(TuningChosen):
            tuning.setdefault(choice.kernel, {}).setdefault(choice.key, choice.config)
        raised = ((scope, f.message) for scope, group in trace.by_scope(VariantFailed).items() for f in group)
        self.trial = replace(trial, tuning=tuning, expected_errors=frozenset(raised))
        for file, text in trial.original.sources:
            self._require_effect_of(file, text)

    def reaching(self, mutant: Mutant) -> list[Test]:
        return self.narrowed.get(mutant) or self._reach.reaching(mutant)

    def run(self, stage: str, trial: Trial, tests: Sequence[str], may_fail: bool = False) -> Events:
        """Runs the tests on the original, shared out among the workers. With `may_fail`, a worker may die."""
        parts = min(self._trials.pool.size, len(tests))
        shares = [replace(trial, tests=tuple(tests[i::parts]), stops_at_failure=False) for i in range(parts)]
        return self._trials.events(stage, shares, may_fail)

    def _run_tests(self) -> None:
        self.collected, tracing = self._collect(), replace(self.trial, task=Task.TRACE)
        self.trace = self.run("Running the tests", tracing, self.collected) if self.collected else Events()
        self._ended = {test: ends[0] for test, ends in self.trace.by_scope(TestEnded).items()}
        ran = [Test.of(name, self.trace) for name in self.collected if name in self._ended]
        self.skipped = [test.name for test in ran if self._ended[test.name].outcome is Outcome.SKIPPED]
        self.tests = [test for test in ran if test.name not in self.skipped and self._reaches_files(test)]
        failed = (test for test in ran if self._ended[test.name].outcome is Outcome.REJECTED)
        self.failing = [test.name for test in failed if test not in self.tests]

    def _wants_newer_gpu(self) -> bool:
        """Whether no test launches a kernel of the mutated files, perhaps because some were skipped.

        A test whose kernel needs more shared memory counts too.
        """
        if self.trace.of(GpuTooSmall, [test.name for test in self.tests]):
            return True
        kinds: tuple[type[CodeUsed], ...] = (TritonUsed, CudaUsed) if self._kernels else (LineRun,)
        is_reached = any(self._seen(test, kind) for test in self.tests for kind in kinds)
        return bool(self.skipped or self._skipped_modules) and not is_reached and not self.failing

    def _try_newer_gpus(self) -> None:
        """Many kernels need nothing of a newer GPU, although their tests are skipped without one."""
        first = dict(vars(self))
        for capability in _NEWER_GPUS:
            self.trial = replace(self.trial, target=replace(self.trial.target, capability=capability))
            self._run_tests()
            if not self._wants_newer_gpu():
                return
        vars(self).update(first)

    def _collect(self) -> list[str]:
        events = self._trials.events("Collecting tests", [replace(self.trial, tests=(), task=Task.COLLECT)])
        if self.stops_at_jit and self._may_need_nvcc(events):
            raise NeedsNvcc
        for trouble in events.of(CannotJudge):
            raise IncompleteError(f"{trouble.message}{_frames(events, NO_TEST)}")
        for failure in events.of(LoadFailed):
            raise MutkernError(f"the tests cannot be collected: {failure.message}{_frames(events, NO_TEST)}")
        self._skipped_modules = [skipped.reason for skipped in events.of(ModuleSkipped)]
        if tests := [test for listed in events.of(TestsCollected) for test in listed.tests]:
            self._preload(events)
        elif not self._skipped_modules:
            raise MutkernError("no tests were collected")
        return tests

    def _may_need_nvcc(self, events: Events) -> bool:
        """NVRTC never gets the kernels of a library that tvm-ffi loads."""
        is_ffi = any("tvm_ffi" in imported.names for imported in events.of(ModulesImported))
        return is_ffi and self.trial.target.device == "cuda" and has_cuda(self.trial.original)

    def _preload(self, events: Events) -> None:
        assert isinstance(self._trials.pool, LocalPool)
        project = Project(self.trial.original, self.trial.build)
        preload(self._trials.pool, project, self.trial.target, events)

    def _seen(self, test: Test, kind: type[E]) -> list[E]:
        return self.trace.of(kind, (NO_TEST, *test.scopes))

    def _reaches_files(self, test: Test) -> bool:
        names = {kernel.name for kernel in self._kernels}
        launches_cuda = any(not names.isdisjoint(used.functions) for used in self._seen(test, CudaUsed))
        return launches_cuda or bool(self._seen(test, TritonUsed) or self.trace.of(LineRun, test.scopes))

    def _require_usable(self) -> None:
        trace = self.trace
        is_simulated = self.trial.target.device == "cpu"
        if not self.collected:
            raise MutkernError(f"no tests were collected: a file was skipped ({self._skipped_modules[0]})")
        require_passing(trace, [test.name for test in self.tests], is_simulated)
        if missing := [test for test in self.collected if test not in self._ended]:
            require_passing(trace, list(self._ended))
            raise IncompleteError(f"{missing[0]} was collected once, but did not run the next time")
        if len(self.skipped) == len(self._ended):
            reason = self._ended[self.skipped[0]].message.removeprefix("Skipped: ")
            raise BaselineError(f"every test was skipped, so there is nothing to score ({reason})")
        if not self.tests or (self._kernels and not trace.of(TritonUsed) and not trace.of(CudaUsed)):
            require_passing(trace, self.failing, is_simulated)
            loaded = {event.file for event in trace.of(FileLoaded)}
            unread = [name for name, _ in self.trial.original.sources if name not in loaded]
            cause = f": they never load {unread[0]}. Is another copy of it installed?" if unread else ""
            skipped = f" ({count(len(self.skipped), 'test')} skipped)" if self.skipped else ""
            raise BaselineError(f"no test{skipped} calls a kernel in the mutated files{cause}")

    def _require_effect_of(self, file: str, text: str) -> None:
        """Proves that a mutant's text is what runs: a file that is made to fail must fail."""
        if not (tests := self._tests_of_file(file)):
            return
        failure = "raise RuntimeError" if file.endswith(".py") else "#error"
        forced = replace(self.trial, original=self.trial.original.edited(file, f"{text}\n{failure}\n"))
        events = self.run(
            "Checking that edits take effect", forced, [min(tests, key=lambda t: t.seconds).name]
        )
        if not events.of(VariantFailed) and not events.of(LoadFailed):
            advice = "They must import it, or read it with open()"
            raise BaselineError(f"an edit of {file} has no effect on the tests. {advice}")

    def _tests_of_file(self, file: str) -> list[Test]:
        names = (kernel.name for kernel in self._kernels if kernel.file == file)
        launching = [
            t
            for name in names
            for is_cuda in (False, True)
            for t in self._reach.launching(file, name, is_cuda)
        ]
        return launching or self._reach.tests_of(LineRun, lambda event: event.file == file)

    def unreached_kernels(self) -> list[UnreachedKernel]:
        return [
            k
            for k in self._kernels
            if not any(self._reach.launching(k.file, k.name, c) for c in (False, True))
        ]

    def has_one_form(self, mutant: Mutant) -> bool:
        """Tells whether the code that the tests compile is all the code that the edit can be in."""
        kernels = {used.kernel for used in self.trace.of(CudaUsed) if used.has_one_form}
        return mutant.language == "cuda" and mutant.function in kernels


def require_passing(events: Events, tests: Sequence[str], is_simulated: bool = False) -> None:
    for test in tests:
        troubles = [trouble.message for trouble in events.of(CannotJudge, [test])]
        has_failed = any(end.outcome is Outcome.REJECTED for end in events.of(TestEnded, [test]))
        if has_failed and events.of(CompileIgnored, [test]):
            failure = events.of(TestEnded, [test])[0].message
            troubles.append(f"it calls torch.compile, which mutkern switches off, and fails ({failure})")
        for trouble in troubles:
            advice = f". Leave it out with `-- --deselect`{_frames(events, test)}" * ("::" in test)
            raise IncompleteError(f"{test} cannot be run here: {trouble}{advice}")
    ends = [(test, end) for test in tests for end in events.of(TestEnded, [test])[:1]]
    if failed := [(test, end.message) for test, end in ends if end.outcome is Outcome.REJECTED]:
        (test, message), others = failed[0], f", and so do {len(failed) - 1} more" if len(failed) > 1 else ""
        why = "A failing test would seem to detect every fault" + _ON_THE_CPU * is_simulated
        why += _frames(events, test)
        raise BaselineError(f"{test} fails on the unchanged code ({message}){others}. {why}")


def _frames(events: Events, scope: str) -> str:
    return "".join(traced.frames for traced in events.of(ErrorTraced, [scope])[:1])
