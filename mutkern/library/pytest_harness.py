"""A pytest run as the checker."""

from __future__ import annotations

import contextlib
import io
import os
import sys
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from mutkern.device.base import cannot_judge
from mutkern.errors import describe
from mutkern.library.plan import Plan
from mutkern.library.preload import installed_modules
from mutkern.library.stage import Stage

# Options with which a plugin would write to the project, start other processes or wait for a person.
_OVERRIDDEN = {
    **dict.fromkeys(("xmlpath", "htmlpath", "report_log", "numprocesses", "debug")),
    **dict.fromkeys(("usepdb", "trace", "json_report", "looponfail", "lf", "stepwise"), False),
    **{"dist": "no", "tx": [], "no_cov": True, "cov_source": [], "log_file": os.devnull},
    **{"maxfail": 0, "tbstyle": "no", "benchmark_disable": True},
}


@dataclass(frozen=True)
class Pytest:
    arguments: tuple[str, ...]

    def __call__(self, plan: Plan) -> None:
        """A worker's job, and its last."""
        stage, known, output = Stage(plan), set(sys.modules), io.StringIO()
        folder = plan.journal.parent
        options = [
            "-o",
            f"cache_dir={folder / 'cache'}",
            f"--basetemp={folder / 'temporary'}",
            "--capture=no",
        ]
        options += ["-W", "ignore::pytest.PytestAssertRewriteWarning"]
        sys.path.insert(0, str(Path.cwd()))  # as `python -m pytest` does
        with (
            stage.set_up(),
            contextlib.redirect_stderr(output) if plan.task == "collect" else contextlib.nullcontext(),
        ):
            code = pytest.main([*options, *self.arguments], plugins=[_Plugin(stage)])
        if code in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.INTERNAL_ERROR):
            lines = [line for line in output.getvalue().splitlines() if line.strip()] or [repr(code)]
            errors = [line for line in lines if "error" in line.lower() and "usage:" not in line]
            stage.journal.note("broken", (errors or lines)[-1].strip())
        if plan.task in ("collect", "survey"):
            modules = installed_modules(plan.project, [name for name in sys.modules if name not in known])
            stage.journal.note("imports", [__name__, *modules])


class _Plugin:
    def __init__(self, stage: Stage) -> None:
        self._stage, self._journal, self._plan = stage, stage.journal, stage.plan
        self._results: list[tuple[str, str]] = []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, Any, Any]:
        vars(early_config.known_args_namespace).update(no_cov=True, cov_source=[])
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        wanted = _OVERRIDDEN | {"benchmark_storage": str(self._plan.journal.parent / "benchmarks")}
        vars(config.option).update({name: v for name, v in wanted.items() if name in config.option})
        return (yield)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self) -> bool:
        """The simulator is slow, and slowness is no detection."""
        return True

    def pytest_ignore_collect(self, collection_path: Path, config: pytest.Config) -> bool | None:
        if not self._plan.tests or not collection_path.is_file():
            return None
        return not any(collection_path.name in test.partition("::")[0] for test in self._plan.tests) or None

    def pytest_exception_interact(self, node: Any, call: pytest.CallInfo[Any]) -> None:
        if isinstance(node, pytest.Collector) and call.excinfo is not None:
            error = call.excinfo.value
            self._journal.note("broken", f"{node.nodeid}: {describe(error.__cause__ or error)}")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, Any, Any]:
        result = yield
        by_id = {item.nodeid: item for item in items}
        if self._plan.task == "collect":
            self._journal.note("tests", list(by_id))
        if self._plan.tests is not None:
            items[:] = [by_id[test] for test in self._plan.tests if test in by_id]
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Generator[None, Any, Any]:
        """What a shared fixture does belongs to every test that uses it, whichever comes first."""
        if fixturedef.scope == "function":
            return (yield)
        with self._scope(f"fixture {fixturedef.argname} {request.node.nodeid} {request.param_index}"):
            return (yield)

    @contextlib.contextmanager
    def _scope(self, name: str) -> Iterator[None]:
        outer = self._journal.scope
        self._stage.enter(name)
        try:
            yield
        finally:
            self._stage.enter(outer)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        self._results, started = [], time.monotonic()
        with self._scope(item.nodeid):
            result = yield
            outcomes = dict(reversed(self._results))
            outcome = next((o for o in ("failed", "skipped") if o in outcomes), "passed")
            seconds, fixtures = time.monotonic() - started, list(getattr(item, "fixturenames", ()))
            self._journal.note("outcome", [outcome, outcomes.get(outcome, ""), seconds, fixtures])
        if (outcome == "failed" and self._plan.stops_at_failure) or self._stage.is_spent():
            item.session.shouldstop = "the verdict is in"
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[Any]) -> Generator[None, Any, Any]:
        report = yield
        if call.excinfo is not None:
            report.mutkern_message = describe(call.excinfo.value)
            if cannot_judge(call.excinfo.value):
                self._stage.note_failure(call.excinfo.value)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # A test that is expected to fail can detect nothing.
        outcome = "skipped" if hasattr(report, "wasxfail") else report.outcome
        self._results.append((outcome, getattr(report, "mutkern_message", "")))
