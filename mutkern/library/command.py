"""Runs a command as the checker. If it is a Python program, its kernels run on mutkern's device."""

from __future__ import annotations

import atexit
import contextlib
import functools
import json
import os
import pickle
import signal
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from mutkern import cache
from mutkern.audit.checker import Checker, Verdict, Watch
from mutkern.command import Command, execute, named_files
from mutkern.corpus.loader import PROBLEM_FILE
from mutkern.corpus.program import Program
from mutkern.device import Target, choose
from mutkern.device.base import UNLIMITED, RunOptions, cannot_judge_from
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


@dataclass(frozen=True)
class CommandHarness:
    """The whole command is one test."""

    command: Command
    environment: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))  # the user's own

    def __call__(self, plan: Plan, files: Mapping[str, Path] | None = None) -> None:
        plan.journal.parent.mkdir(parents=True, exist_ok=True)
        journal, started = Journal(plan.journal), time.monotonic()
        if plan.task == "collect":
            return journal.note("tests", [TEST])
        first = next(iter(plan.project.names))
        code, is_accepted, last = self._execute(plan, files or {"solution": first, "problem": first})
        journal.scope = TEST
        if code == -signal.SIGKILL:
            journal.note("failure", ["error", "the command was killed, perhaps for want of memory"])
        elif code and not is_accepted and cannot_judge_from(last):
            journal.note("failure", ["error", last])
        outcome = "passed" if is_accepted else "failed"
        journal.note("outcome", [outcome, last or f"exit code {code}", time.monotonic() - started, []])

    def _execute(self, plan: Plan, files: Mapping[str, Path]) -> tuple[int, bool, str]:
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
        # This worker's own, if there are several.
        environment |= {name: os.environ[name] for name in ["CUDA_VISIBLE_DEVICES"] if name in os.environ}
        return execute(self.command, files, environment)


def attend(plan_file: str) -> None:
    """In the command's own process."""
    stage = Stage(pickle.loads(Path(plan_file).read_bytes()))
    stage.journal.scope = TEST
    stack = contextlib.ExitStack()
    stack.enter_context(stage.set_up())
    atexit.register(stack.close)


@dataclass(frozen=True)
class CommandChecker(Checker):
    """For a corpus: the command is given each variant as a file."""

    harness: CommandHarness
    takes_cheats = False

    @classmethod
    def of(cls, harness: CommandHarness) -> CommandChecker:
        if "{solution}" not in harness.command.template:
            raise MutkernError("the command must say where the solution's file goes, with {solution}")
        return cls(Path("--command"), repr(harness.command), harness)

    @property
    def files(self) -> list[Path]:
        return named_files(self.harness.command)

    def run(self, judge: Judge, program: Program, seed: int, watch: Watch | None = None) -> Verdict:
        original = next(o for o in judge.loaded.originals if o.name == program.name)
        target = choose("cpu" if judge.device.is_simulated else "cuda")
        trial = functools.partial(self._trial, target, seed)
        notes = trial(program, UNLIMITED if program == original else MIN_STEP_LIMIT)
        if "hang" in dict(notes.all("failure")) and program != original:
            work = trial(original, UNLIMITED).all("work")
            if (limit := HANG_FACTOR * max((steps for steps, *_ in work), default=0)) > MIN_STEP_LIMIT:
                notes = trial(program, limit)
        corpus = {judge.loaded.folder / PROBLEM_FILE, *judge.loaded.helpers, *original.library}
        files = {Path(name) for name in notes.all("uses")} - corpus
        return replace(self._verdict(notes, target), files=tuple(sorted(files)))

    def _trial(self, target: Target, seed: int, program: Program, step_limit: int) -> Notes:
        with cache.scratch() as scratch:
            folder = scratch.resolve()
            program, files = _lay_out(program, folder / "files")
            run_options = RunOptions(seed=seed, step_limit=step_limit)
            plan = Plan(
                Project(program), program, target, seed, folder, run_options=run_options, routes_all=True
            )
            self.harness(plan, files)
            return Notes(plan.journal)

    def _verdict(self, notes: Notes, target: Target) -> Verdict:
        ((outcome, message, seconds, _),), failures = notes.all("outcome"), dict(notes.all("failure"))
        # On a GPU the command may run kernels where mutkern cannot see them.
        calls = len(notes.all("code")) or int(
            bool(failures or notes.all("reached")) or target.device == "cuda"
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
    if program.is_external:  # a library stays where it is, and is mutated as it is read
        return program, files
    for helper in program.folder.rglob("*.py"):
        write_atomically(folder / helper.relative_to(program.folder), helper.read_bytes())
    for name, text in program.sources:
        write_atomically(folder / name, text.encode())
    return replace(program, folder=folder), files | {"solution": folder / program.name}
