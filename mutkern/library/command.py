"""Runs a command as the checker. If it is a Python program, its kernels run on mutkern's device."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from mutkern.audit.checker import Verdict, Watch
from mutkern.command import Command, accepts, command_line
from mutkern.corpus.loader import PROBLEM_FILE
from mutkern.corpus.program import Program
from mutkern.device import Target
from mutkern.device.base import Manner
from mutkern.device.runner import HANG_FACTOR, MIN_STEP_LIMIT
from mutkern.errors import MutkernError
from mutkern.files import write_atomically
from mutkern.imported.convert import write_for_harness
from mutkern.library.journal import Journal, Notes
from mutkern.library.plan import Plan
from mutkern.library.project import Project
from mutkern.library.stage import Stage
from mutkern.witness.judge import Judge

TEST = "the command"
_MOST_OUTPUT_BYTES = 2**24


@dataclass(frozen=True)
class CommandHarness:
    """The whole command is one test."""

    command: Command
    environment: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))  # the user's own

    def __call__(self, plan: Plan, files: Mapping[str, Path] | None = None) -> None:
        plan.journal.parent.mkdir(parents=True, exist_ok=True)
        journal, started = Journal(plan.journal), time.monotonic()
        if plan.tests == ():
            return journal.note("tests", [TEST])
        first = next(iter(plan.project.names))
        code, output = self._execute(plan, files or {"solution": first, "problem": first})
        journal.scope = TEST
        if code == -signal.SIGKILL:
            journal.note("failure", ["error", "the command was killed, perhaps for want of memory"])
        last = next((line for line in reversed(output.splitlines()) if line.strip()), f"exit code {code}")
        outcome = "passed" if accepts(self.command, code, output) else "failed"
        journal.note("outcome", [outcome, last.strip()[:400], time.monotonic() - started, []])

    def _execute(self, plan: Plan, files: Mapping[str, Path]) -> tuple[int, str]:
        write_atomically(plan_file := plan.journal.with_name("plan"), pickle.dumps(plan))
        path = [str(Path(__file__).with_name("startup")), *filter(None, [self.environment.get("PYTHONPATH")])]
        environment = dict(self.environment) | {
            "MUTKERN_TRIAL": json.dumps([sys.version_info[:2], sys.path, str(plan_file)]),
            "MUTKERN_CACHE": os.environ["MUTKERN_CACHE"],
            "PYTHONPATH": os.pathsep.join(path),
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONHASHSEED": "0",
            "OMP_NUM_THREADS": "1",
        }
        words = command_line(self.command, files)
        with tempfile.TemporaryFile(dir=plan.folder) as log:
            try:
                code = subprocess.call(words, env=environment, stdout=log, stderr=log)
            except OSError as error:
                raise MutkernError(f"cannot run {words[0]}: {error.strerror}") from None
            log.seek(max(0, log.tell() - _MOST_OUTPUT_BYTES))
            return code, log.read().decode(errors="replace")


def attend(plan_file: str) -> None:
    """In the command's own process."""
    stage = Stage(pickle.loads(Path(plan_file).read_bytes()))
    stage.journal.scope = TEST
    stack = contextlib.ExitStack()
    stack.enter_context(stage.set_up())
    atexit.register(stack.close)


@dataclass(frozen=True)
class CommandChecker:
    """For a corpus: the command is given each variant as a file."""

    harness: CommandHarness
    target: Target
    scratch: Path
    path = Path("--command")
    takes_cheats = False

    def run(self, judge: Judge, program: Program, seed: int, watch: Watch | None = None) -> Verdict:
        original = next(o for o in judge.loaded.originals if o.name == program.name)
        if program == original:
            return self._verdict(self._trial(program, seed, Manner().step_limit))
        notes = self._trial(program, seed, MIN_STEP_LIMIT)
        if "hang" in dict(notes.all("failure")):
            work = self._trial(original, seed, Manner().step_limit).all("work")
            if (limit := HANG_FACTOR * max((steps for steps, *_ in work), default=0)) > MIN_STEP_LIMIT:
                notes = self._trial(program, seed, limit)
        return self._verdict(notes)

    def _trial(self, program: Program, seed: int, step_limit: int) -> Notes:
        with tempfile.TemporaryDirectory(dir=self.scratch) as name:
            folder = Path(name).resolve()
            program, files = _lay_out(program, folder / "files")
            manner = Manner(seed=seed, step_limit=step_limit)
            plan = Plan(Project(program), program, self.target, seed, folder, manner=manner, routes_all=True)
            self.harness(plan, files)
            return Notes(plan.journal)

    def _verdict(self, notes: Notes) -> Verdict:
        ((outcome, message, seconds, _),), failures = notes.all("outcome"), dict(notes.all("failure"))
        # On a GPU the command may run kernels where mutkern cannot see them.
        calls = len(notes.all("code")) or int(
            bool(failures or notes.all("reached")) or self.target.device == "cuda"
        )
        if "error" in failures:
            return Verdict("invalid", message=failures["error"])
        if outcome == "passed" and "hang" not in failures:
            return Verdict("accepted", calls=calls, seconds=seconds)
        how = next(
            (how for how in ("hang", "crash") if how in failures), "exception" if failures else "rejected"
        )
        return Verdict("rejected", how, failures.get(how, message), calls, seconds)


def _lay_out(program: Program, folder: Path) -> tuple[Program, dict[str, Path]]:
    """Where the variant is written, and the files that the command is told of."""
    if written := write_for_harness(program, folder):
        return written
    files = {"solution": program.path, "problem": program.folder / PROBLEM_FILE}
    if program.is_foreign:  # a library stays where it is, and is mutated as it is read
        return program, files
    for helper in program.folder.rglob("*.py"):
        write_atomically(folder / helper.relative_to(program.folder), helper.read_bytes())
    for name, text in program.sources:
        write_atomically(folder / name, text.encode())
    return replace(program, folder=folder), files | {"solution": folder / program.name}
