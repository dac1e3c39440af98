"""Any program as the checker. If it is a Python program, its kernels run on mutkern's device."""

import ast
import atexit
import contextlib
import json
import os
import pickle
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

from mutkern.audit.checker import Task, Trial
from mutkern.audit.events import (
    CannotJudge,
    Events,
    EventWriter,
    Outcome,
    TestEnded,
    TestsCollected,
    VariantCalled,
)
from mutkern.checkers.process.base import EVENTS_FILE, ProcessChecker
from mutkern.checkers.process.runtime import ProcessRuntime
from mutkern.command import Command, execute, named_files
from mutkern.corpus.loader import PROBLEM_FILE
from mutkern.corpus.program import Program
from mutkern.device.base import cannot_judge_from
from mutkern.files import write_atomically
from mutkern.imported.convert import write_for_harness
from mutkern.mutate.python import is_jit
from mutkern.report.privacy import without_paths

_TEST = "the command"


class CommandChecker(ProcessChecker):
    """The whole command counts as one test. A variant of a corpus is given to it as a file."""

    name = "--command"

    def __init__(self, command: Command) -> None:
        self._command, self._environment = command, dict(os.environ)  # the user's own, and not a worker's
        self.label, self.text = without_paths(command.template), repr(command)
        given = {"--command": self.label, "--accept": command.accept, "--reject": command.reject}
        self.words = [word for flag, value in given.items() if value for word in (flag, value)]

    @property
    def files(self) -> list[Path]:
        return named_files(self._command)

    def run(self, trial: Trial) -> Events:
        """Also runs it a second time on a GPU, if it launches its kernels where mutkern cannot see them."""
        events = super().run(trial)
        if trial.target.device == "cpu" or not trial.context or trial.is_observed or events.of(VariantCalled):
            return events
        if trial.mutant is None:  # if it calls the kernel, it must notice one that always fails
            forced = replace(trial, original=_always_failing(trial.original))
            if not _rejects(super().run(forced)):
                return events
        elif _rejects(events) and not _rejects(super().run(trial)):
            events.add(CannotJudge("the command rejected it in only one of two runs"))
        events.add(VariantCalled())
        return events

    def execute(self, trial: Trial, folder: Path) -> None:
        events, started = EventWriter(folder / EVENTS_FILE), time.monotonic()
        with contextlib.closing(events):
            if trial.task is Task.COLLECT:
                return events.add(TestsCollected((_TEST,)))
            code, is_accepted, last = self._execute(trial, folder)
            events.scope = _TEST
            if code == -signal.SIGKILL:
                events.add(CannotJudge("the command was killed, perhaps for lack of memory"))
            elif code and not is_accepted and cannot_judge_from(last):
                events.add(CannotJudge(last))
            message = "" if is_accepted else last or f"exit code {code}"
            outcome = Outcome.ACCEPTED if is_accepted else Outcome.REJECTED
            events.add(TestEnded(outcome, message, time.monotonic() - started))

    def _execute(self, trial: Trial, folder: Path) -> tuple[int, bool, str]:
        program, subject_files = trial.program, set()
        files = {"solution": program.path, "problem": program.path}
        if trial.context:
            loaded = trial.context.judge().loaded
            subject_files = {loaded.folder / PROBLEM_FILE, *loaded.helpers, *trial.original.library}
            program, files = _lay_out(program, folder / "files")
        trial_file = folder / "trial"
        write_atomically(trial_file, pickle.dumps((trial, program, folder, subject_files)))
        path = [str(Path(__file__).parent / "process" / "startup"), self._environment.get("PYTHONPATH")]
        environment = self._environment | {
            "MUTKERN_TRIAL": json.dumps([sys.version_info[:2], sys.path, str(trial_file)]),
            "MUTKERN_CACHE": os.environ["MUTKERN_CACHE"],
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONHASHSEED": "0",
            "OMP_NUM_THREADS": "1",
        }
        # With several GPUs, the command gets that of its worker.
        environment |= {name: os.environ[name] for name in ["CUDA_VISIBLE_DEVICES"] if name in os.environ}
        if trial.build is None:
            return execute(self._command, files, environment)
        runtime = ProcessRuntime(trial, program, folder)
        assert runtime.native is not None
        runtime.events.scope, server = _TEST, runtime.native.server
        command = replace(self._command, template=trial.build.redirected(self._command.template))
        with contextlib.closing(runtime.events), server.listening() as address:
            return execute(
                command, files, environment | trial.build_environment(environment) | address, server
            )


def _rejects(events: Events) -> bool:
    return not events.of(CannotJudge) and any(end.outcome is Outcome.REJECTED for end in events.of(TestEnded))


def _always_failing(program: Program) -> Program:
    """Makes each Python function raise. A solution without Python is made not to compile instead."""
    # The first file of an imported or external program is launch code, which a command is not given.
    files = dict(program.sources[program.is_external and len(program.sources) > 1 :])
    for name in [name for name in files if name.endswith(".py")] or files:
        text = f'#error "mutkern"\n{files[name]}'
        if name.endswith(".py"):
            tree = ast.parse(files[name])
            for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
                if function.name != "__init__" and not any(map(is_jit, function.decorator_list)):
                    function.body[:0] = ast.parse("raise RuntimeError").body
            text = ast.unparse(tree)
        program = program.edited(name, text)
    return program


def set_up_process(trial_file: str) -> None:
    """Runs in the command's own process, as Python starts."""
    runtime = ProcessRuntime(*pickle.loads(Path(trial_file).read_bytes()))
    runtime.events.scope = _TEST
    stack = contextlib.ExitStack()
    stack.enter_context(runtime.set_up())
    atexit.register(stack.close)
    atexit.register(_exit_if_failed, runtime)


def _exit_if_failed(runtime: ProcessRuntime) -> None:
    """On a real GPU, the program's next call of CUDA would have raised."""
    if runtime.deferred.settle():
        sys.stdout.flush()
        os._exit(1)


def _lay_out(program: Program, folder: Path) -> tuple[Program, dict[str, Path]]:
    """Writes the variant to the folder. Returns it as it lies there, and the placeholders' files."""
    if written := write_for_harness(program, folder):
        return written
    files = {"solution": program.path, "problem": program.folder / PROBLEM_FILE}
    if program.is_external:  # a library stays where it is, and is mutated as it is read
        return program, files
    for helper in program.folder.rglob("*.py"):
        write_atomically(folder / helper.relative_to(program.folder), helper.read_bytes())
    for name, text in program.sources:
        write_atomically(folder / name, text.encode())
    return replace(program, folder=folder), files | {"solution": folder / program.name}
