"""The command that a reader of a report would run next."""

import itertools
import os
import shlex
from pathlib import Path

from mutkern.files import bundled
from mutkern.model import Status
from mutkern.report.schema import Comparison, Entry, Report

# The options of `mutkern audit` that `mutkern replay` needs too. Each takes one value.
_PATHS = ("--corpus", "--solution", "--rules", "--mutate")
_OTHERS = (
    "--variations",
    "--legal",
    "--size",
    "--range",
    "--max-elements",
    "--weights",
    "--precision",
    "--build",
    "--device",
)
_CHECKER = ("--command", "--accept", "--reject")


def replay_arguments(run: Report | Comparison) -> list[str]:
    """Returns what must follow `mutkern replay ID` for a mutant of this run. It is empty if unknown."""
    try:
        words = shlex.split(run.provenance.command)[2:]
    except ValueError:
        return []
    end = words.index("--") if "--" in words else len(words)
    words, pytest_args = words[:end], words[end:]
    first_option = next((i for i, word in enumerate(words) if word.startswith("--")), len(words))
    wanted = (*_PATHS, *_OTHERS, *(_CHECKER if run.settings.mutate else ()))
    pairs = [pair for pair in itertools.pairwise(words) if pair[0] in wanted]
    # The device is only named if it is a simulator of another GPU. A witness holds on any other.
    options = [word for flag, value in pairs if flag != "--device" or ":" in value for word in (flag, value)]
    return [*words[:first_option], *options, *pytest_args] if run.settings.mutate else options


def first_miss(report: Report) -> Entry | None:
    """Returns a miss of the first finding, or else any. An edit shows more than a cheat does."""
    misses = [mutant for mutant in report.mutants if mutant.status is Status.MISSED]
    foremost = set(report.findings[0].mutants if report.findings else ())
    return min(misses, key=lambda miss: (miss.id not in foremost, miss.family == "cheat"), default=None)


def replay_command(report: Report, mutant: Entry, folder: Path) -> str | None:
    """Returns a command that works in the working folder, if there is one. `folder` has the audited files.

    A report has only the last part of a path that was outside the folder in which the audit ran.
    """
    words = replay_arguments(report)
    for index, flag in enumerate(words[:-1]):
        if flag in _PATHS:
            name = words[index + 1]
            if flag == "--corpus" and os.path.isdir(bundled("corpora") / name):  # noqa: PTH112, which never raises
                continue
            places = [name, *([str(folder), str(folder / name)] if flag == "--corpus" else ())]
            found = [p for p in places if os.path.exists(p) and (p == name or Path(p).name == name)]  # noqa: PTH110
            if not found:
                return None
            words[index + 1] = found[0]
    return shlex.join(["mutkern", "replay", mutant.id, *words]) if words else None
