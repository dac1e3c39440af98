"""Runs a checker in the built copy of its project. Its trial and its events name the user's own files."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from msgspec import structs

from mutkern import cache
from mutkern.audit.checker import Trial
from mutkern.audit.events import Event, Events, FileUsed
from mutkern.checkers.process.events import CaseSeen


def run_in_copy(trial: Trial, run: Callable[[Trial], Events]) -> Events:
    assert trial.build is not None
    build, original = trial.build, trial.original
    moved = replace(
        trial,
        original=replace(original, folder=build.in_copy(original.folder)),
        edited_tests={build.in_copy(path): text for path, text in trial.edited_tests.items()},
    )
    # Runs that build would overwrite each other's binaries.
    turn = cache.lock(f"run-{build.folder.name}") if build.is_built_by_checker else contextlib.nullcontext()
    with turn, contextlib.chdir(build.copy):
        events = run(moved)

    def restored(event: Event) -> Event:
        is_about_file = isinstance(event, FileUsed | CaseSeen)
        return structs.replace(event, path=build.in_root(event.path)) if is_about_file else event  # type: ignore[attr-defined]

    pairs = ((scope, restored(event)) for scope, event in events.pairs())
    # What the build has made follows from the project's own files.
    return Events((s, e) for s, e in pairs if not (isinstance(e, FileUsed) and _is_made(e, trial)))


def _is_made(used: FileUsed, trial: Trial) -> bool:
    return not used.path.exists() or bool(trial.build and used.path.is_relative_to(trial.build.folder))
