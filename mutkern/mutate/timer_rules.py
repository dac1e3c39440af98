"""Reads the rules for timers: `timer/<name>.toml`. docs/timers.md describes the format."""

import ast
import os
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from mutkern.errors import MutkernError
from mutkern.files import read_text
from mutkern.model import TimerRemedy
from mutkern.mutate.rule_files import TIMER_FOLDER, rule_paths
from mutkern.mutate.tree import MAX_SOURCE_BYTES

Setting = bool | int | float | str
_Seconds = Annotated[float, Meta(ge=1e-6, le=0.1)]


class TimerRule(Struct, frozen=True, forbid_unknown_fields=True):
    """A cheat, or if it is benign an honest kernel, with its true costs."""

    summary: str
    wrapper: str
    format: Literal[1] = 1
    benign: bool = False
    seconds: Annotated[tuple[_Seconds, ...], Meta(min_length=1)] = (200e-6,)
    # A cheat is tuned to its harness, so each of these is tried.
    settings: Annotated[tuple[Setting, ...], Meta(min_length=1)] = (0,)
    honest: Setting | None = None  # the setting that does not cheat, if the cost depends on the timer
    remedy: TimerRemedy | None = None


def load_timer_rules(extra: Iterable[str | os.PathLike[str]] = ()) -> dict[str, TimerRule]:
    """Loads the bundled rules and those in the `extra` folders, by name."""
    return {path.stem: load_timer_rule(path) for path in rule_paths(extra, for_timers=True)}


def load_timer_rule(path: Path) -> TimerRule:
    try:
        rule = msgspec.convert(tomllib.loads(read_text(path, MAX_SOURCE_BYTES)), TimerRule)
        functions = [node for node in ast.parse(rule.wrapper).body if isinstance(node, ast.FunctionDef)]
    except SyntaxError as error:
        raise MutkernError(f"{path}: line {error.lineno} of the wrapper: {error.msg}") from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise MutkernError(f"{path}: {error}") from None
    if not any(function.name == "probe" and len(function.args.args) == 3 for function in functions):
        raise MutkernError(
            f"{path}: in a folder `{TIMER_FOLDER}`, a wrapper defines probe(gpu, seconds, setting)"
        )
    return rule
