"""A pytest run as the checker."""

import contextlib
import io
import os
import sys
import time
import traceback
from collections.abc import Generator, Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

import pytest
from triton import OutOfResources

from mutkern.audit.checker import Task, Trial, never_returned
from mutkern.audit.events import CannotJudge, LoadFailed, Outcome, TestEnded, TestsCollected
from mutkern.checkers.process.base import ProcessChecker
from mutkern.checkers.process.cases import OperationCounter, describe_case
from mutkern.checkers.process.events import (
    ErrorTraced,
    FixtureRan,
    GpuTooSmall,
    ModulesImported,
    ModuleSkipped,
    OperationsCounted,
)
from mutkern.checkers.process.preload import installed_modules
from mutkern.checkers.process.runtime import ProcessRuntime
from mutkern.device.base import cannot_judge
from mutkern.device.fresh_memory import beneath_other_modes
from mutkern.errors import describe
from mutkern.patching import package_of
from mutkern.report.privacy import shown, without_paths
from mutkern.scripts import require_tests

_OUTCOMES = {"failed": Outcome.REJECTED, "skipped": Outcome.SKIPPED}  # in a test, the first of these counts
_RUNS_TESTS, _MOST_FRAMES = ("_pytest", "pluggy", "importlib", "mutkern"), 12
# Options with which a plugin would write to the project, start other processes or wait for a person.
_OVERRIDDEN = {
    **dict.fromkeys(("xmlpath", "htmlpath", "report_log", "numprocesses", "debug")),
    **dict.fromkeys(("usepdb", "trace", "json_report", "looponfail", "lf", "stepwise"), False),
    **{"dist": "no", "tx": [], "no_cov": True, "cov_source": [], "log_file": os.devnull},
    **{"maxfail": 0, "tbstyle": "no", "benchmark_disable": True},
}


class PytestChecker(ProcessChecker):
    """Runs pytest inside a worker, which can then be used for nothing else."""

    needs_new_process = has_editable_tests = True

    def __init__(self, tests: Sequence[str], pytest_args: Sequence[str]) -> None:
        parts = [test.partition("::") for test in tests]
        require_tests(list(tests))
        self._tests, self._options, self._paths = tests, pytest_args, [Path(path) for path, *_ in parts]
        self.name = self.label = " ".join(Path(test).name for test in tests)
        self.words = [shown(path) + separator + name for path, separator, name in parts]
        self.last_words = [*map(without_paths, pytest_args)]
        self.text = repr(list(pytest_args))

    @property
    def folders(self) -> list[Path]:
        return self._paths

    def execute(self, trial: Trial, folder: Path) -> None:
        runtime, known, output = ProcessRuntime(trial, trial.program, folder), set(sys.modules), io.StringIO()
        options = [
            "--capture=no",
            "-o",
            f"cache_dir={folder / 'cache'}",
            f"--basetemp={folder / 'temporary'}",
        ]
        options += ["-W", "ignore::pytest.PytestAssertRewriteWarning"]
        sys.path.insert(0, str(Path.cwd()))  # as `python -m pytest` does
        capture = contextlib.redirect_stderr(output if trial.task is Task.COLLECT else sys.stderr)
        with runtime.set_up(), capture:
            tests = map(str, dict.fromkeys(self._paths)) if trial.edited_tests else self._tests
            words = map(trial.build.redirected if trial.build else str, (*tests, *self._options))
            code = pytest.main([*options, *words], plugins=[_Plugin(runtime)])
        if code in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.INTERNAL_ERROR):
            lines = [line for line in output.getvalue().splitlines() if line.strip()] or [repr(code)]
            errors = [line for line in lines if "error" in line.lower() and "usage:" not in line]
            is_pytests = code == pytest.ExitCode.INTERNAL_ERROR and trial.task is Task.RUN
            runtime.events.add((CannotJudge if is_pytests else LoadFailed)((errors or lines)[-1].strip()))
        if trial.task is not Task.RUN:
            modules = installed_modules(runtime.project, [name for name in sys.modules if name not in known])
            runtime.events.add(ModulesImported((__name__, *modules)))


def _frames_of(error: BaseException) -> str:
    """The last frames of an error's traceback, without those of pytest, the importer and mutkern."""
    frames = traceback.walk_tb(error.__traceback__)
    kept = [(frame, line) for frame, line in frames if package_of(frame) not in _RUNS_TESTS]
    summary = traceback.StackSummary.extract(iter(kept[-_MOST_FRAMES:]))
    return "".join(f"\n  {shown(f.filename)}:{f.lineno}: in {f.name}\n    {f.line}" for f in summary)


class _PlainImport:
    """Keeps pytest from rewriting the assertions of an edited file, since it would load the text on disk."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._files = {file.resolve() for file in files}
        self._names = {name for file in self._files for name in (file.stem, file.parent.name)}

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.rpartition(".")[2] in self._names else None
        return spec if spec and spec.origin and Path(spec.origin).resolve() in self._files else None


class _Plugin:
    """Selects and orders the tests, and reports their outcomes as events."""

    def __init__(self, runtime: ProcessRuntime) -> None:
        self._runtime, self._events, self._trial = runtime, runtime.events, runtime.trial
        self._has_failed, self._line = False, 0
        self._results: list[tuple[str, str]] = []
        self._names: dict[pytest.Item, str] = {}

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, Any, Any]:
        vars(early_config.known_args_namespace).update(no_cov=True, cov_source=[])
        sys.meta_path.insert(0, _PlainImport([*self._runtime.project.names, *self._trial.edited_tests]))
        try:
            return (yield)
        except Exception as error:  # pytest would only print it
            self._note_load_failure("conftest.py", error)
            raise

    def _note_load_failure(self, file: str, error: BaseException) -> None:
        error = error.__cause__ or error
        if cannot_judge(cause := self._runtime.cause_of(error)):
            self._events.add(CannotJudge(f"{file} cannot be imported here: {describe(cause)}"))
        self._events.add(LoadFailed(f"{file}: {describe(error)}"))
        self._note_frames(error)

    def _note_frames(self, error: BaseException) -> None:
        if self._trial.task is not Task.RUN:
            self._events.add(ErrorTraced(_frames_of(error)))
            if isinstance(error, OutOfResources):
                self._events.add(GpuTooSmall())

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.skipped and isinstance(report.longrepr, tuple):
            self._events.add(ModuleSkipped(report.longrepr[2].removeprefix("Skipped: ")))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        wanted = _OVERRIDDEN | {"benchmark_storage": str(self._runtime.folder / "benchmarks")}
        vars(config.option).update({name: v for name, v in wanted.items() if name in config.option})
        return (yield)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self) -> bool:
        """The simulator is slow, and slowness is no detection."""
        return True

    def pytest_ignore_collect(self, collection_path: Path, config: pytest.Config) -> bool | None:
        if not self._trial.tests or not collection_path.is_file():
            return None
        return not any(collection_path.name in test.partition("::")[0] for test in self._trial.tests) or None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> Generator[None, Any, Any]:
        """Drops the cases that this trial does not run. Making their items may take longer than the tests."""
        result = yield
        if self._trial.tests and (cases := vars(metafunc).get("_calls")):
            wanted = set(self._trial.tests)
            if kept := [case for case in cases if f"{metafunc.definition.nodeid}[{case.id}]" in wanted]:
                cases[:] = kept
            elif not any(test.startswith(f"{metafunc.definition.nodeid}[") for test in wanted):
                del cases[1:]
        return result

    def pytest_exception_interact(self, node: Any, call: pytest.CallInfo[Any]) -> None:
        if isinstance(node, pytest.Collector) and call.excinfo is not None:
            self._note_load_failure(node.nodeid, call.excinfo.value)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, Any, Any]:
        edited = [item for item in items if item.path.resolve() in self._trial.edited_tests]
        result = yield
        by_id = {item.nodeid: item for item in (*edited, *items)}
        if self._trial.task is Task.COLLECT:
            self._events.add(TestsCollected(tuple(by_id)))
        for (
            item
        ) in edited:  # a fixture may give a new test parameters. Its name then stands for its first case
            by_id.setdefault(item.nodeid.partition("[")[0], item)
        if self._trial.tests is not None:
            self._names = {by_id[test]: test for test in self._trial.tests if test in by_id}
            items[:] = self._names
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Generator[None, Any, Any]:
        """What a shared fixture does belongs to every test that uses it, whichever comes first."""
        if fixturedef.scope == "function":
            return (yield)
        with self._scope(f"fixture {fixturedef.argname} {request.node.nodeid} {request.param_index}"):
            self._events.add(FixtureRan(fixturedef.argname))
            return (yield)

    @contextlib.contextmanager
    def _scope(self, name: str) -> Iterator[None]:
        outer = self._events.scope
        self._runtime.enter(name)
        try:
            yield
        finally:
            self._runtime.enter(outer)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        self._results, self._line, started = [], 0, time.monotonic()
        with self._scope(self._names.get(item, item.nodeid)):
            result = yield
            messages = dict(reversed(self._results))
            found = ((outcome, messages[word]) for word, outcome in _OUTCOMES.items() if word in messages)
            outcome, message = next(found, (Outcome.ACCEPTED, ""))
            fixtures = tuple(getattr(item, "fixturenames", ()))
            self._events.add(
                TestEnded(outcome, message, time.monotonic() - started, fixtures, line=self._line)
            )
        self._has_failed |= outcome is Outcome.REJECTED
        # A function that has only raised so far may work in a later test, which would make it a fault.
        is_decided = self._has_failed and not never_returned(self._events)
        if (is_decided and self._trial.stops_at_failure) or self._runtime.is_spent():
            # With `shouldstop`, pytest would format a traceback, which can take longer than the tests.
            item.session.shouldfail = "the verdict is in"
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, Any]:
        try:
            return (yield from self._run_test(item))
        finally:
            self._runtime.deferred.raise_failure()

    def _run_test(self, item: pytest.Item) -> Generator[None, Any, Any]:
        if self._trial.task is not Task.TRACE:
            return (yield)
        if not self._trial.edited_tests:
            if isinstance(item, pytest.Function) and (case := describe_case(item)):
                self._events.add(case)
            return (yield)
        try:
            with beneath_other_modes(counter := OperationCounter(self._trial.most_operations)):
                return (yield)
        finally:
            self._events.add(OperationsCounted(counter.number))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[Any]
    ) -> Generator[None, Any, Any]:
        report = yield
        if call.excinfo is not None:
            report.mutkern_message = describe(call.excinfo.value)
            if report.failed:
                frames = traceback.walk_tb(call.excinfo.value.__traceback__)
                self._line = next((n for f, n in frames if Path(f.f_code.co_filename) == item.path), 0)
                self._note_frames(call.excinfo.value)
            if cannot_judge(self._runtime.cause_of(call.excinfo.value)):
                self._runtime.note_failure(call.excinfo.value)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # A test that is expected to fail can detect nothing.
        outcome = "skipped" if hasattr(report, "wasxfail") else report.outcome
        self._results.append((outcome, getattr(report, "mutkern_message", "")))
