"""Defaults for the options, from [tool.mutkern] in the nearest pyproject.toml."""

import difflib
import os
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import click

from mutkern.errors import MutkernError
from mutkern.files import read_text
from mutkern.words import require_known

# They belong to one run.
_NOT_SETTINGS = ("shard", "resume")
_PATHS = ("checker", "corpus", "mutate", "solution", "rules", "out", "baseline")
_MAY_BE_BUNDLED = ("checker", "corpus")
_ABOUT_THE_CORPUS = (
    "corpus",
    "solution",
    "size",
    "range",
    "max-elements",
    "weights",
    "rules",
    "device",
    "jobs",
)
_ABOUT_THE_GATE = ("min-detection", "max-false-kills", "baseline", "allow-new-silences")
_ABOUT_THE_OUTCOME = (*_ABOUT_THE_GATE, "format", "annotations", "verbose")
_ABOUT_THE_SUBJECT = (*_ABOUT_THE_CORPUS, "mutate", "precision", "build")
_SHARED_KEYS = {
    **dict.fromkeys(("merge", "report"), _ABOUT_THE_OUTCOME),
    **dict.fromkeys(("list", "show"), _ABOUT_THE_SUBJECT),
    "audit-timer": ("rules",),
    "replay": (
        *_ABOUT_THE_SUBJECT,
        "checker",
        "command",
        "accept",
        "reject",
        "pytest-args",
        "variations",
        "legal",
    ),
}


def defaults(group: click.Group, name: str) -> dict[str, Any]:
    """Reads the defaults of the command `name`. The keys are those of `audit`; other commands share some."""
    known = {_key(p): p for p in group.commands["audit"].params if _key(p) not in _NOT_SETTINGS}
    path, table = _find(keys := [*known, "pytest-args"])
    try:
        table = _with_hyphens(table)
        require_known("key", table, keys)
        values = {key: _converted(key, value, known.get(key), path.parent) for key, value in table.items()}
    except (ValueError, click.BadParameter) as error:
        raise MutkernError(f"{path}: in [tool.mutkern], {error}") from None
    shared = _SHARED_KEYS.get(name, _ABOUT_THE_CORPUS) if name != "audit" else values
    own = {_key(parameter): str(parameter.name) for parameter in group.commands[name].params}
    source = {"source": values["out"]} if name == "report" and "out" in values else {}
    return source | {own.get(key, key): value for key, value in values.items() if key in shared}


def _key(parameter: click.Parameter) -> str:
    return "checker" if isinstance(parameter, click.Argument) else parameter.opts[-1].lstrip("-")


def _find(keys: Collection[str]) -> tuple[Path, dict[str, Any]]:
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (path := folder / "pyproject.toml").is_file() and (table := _table_in(path, keys)) is not None:
            return path, table
        if (folder / ".git").exists():
            break
    return Path(), {}


def _table_in(path: Path, keys: Collection[str]) -> dict[str, Any] | None:
    """Reads [tool.mutkern]. Settings that are almost there are refused, or their gate would never apply."""
    text = read_text(path)
    try:
        document = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        if "mutkern" not in text.lower():
            return None
        raise MutkernError(f"{path}: {error}") from None
    found: dict[tuple[str, ...], Any] = {(name,): value for name, value in document.items()}
    for parent, value in document.items():
        found |= {(parent, name): inner for table in _tables(value) for name, inner in table.items()}
    table = found.pop(("tool", "mutkern"), None)
    if table is not None and not (isinstance(table, dict) and isinstance(document["tool"], dict)):
        raise MutkernError(f"{path}: the settings must be one table, [tool.mutkern], with single brackets")
    for names, value in found.items():
        has_settings = any(key.replace("_", "-") in keys for own in _tables(value) for key in own)
        is_alike = difflib.get_close_matches(names[-1].lower().removeprefix("tool."), ["mutkern"], cutoff=0.8)
        if names == ("mutkern",) or (has_settings and is_alike):
            raise MutkernError(f"{path}: the settings under [{'.'.join(names)}] belong under [tool.mutkern]")
    return table


def _tables(value: Any) -> list[dict[str, Any]]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]


def _with_hyphens(table: dict[str, Any]) -> dict[str, Any]:
    renamed = {}
    for key, value in table.items():
        if (name := key.replace("_", "-")) in renamed:
            raise ValueError(f"`{name}` is set twice")
        renamed[name] = value
    return renamed


def _converted(key: str, value: Any, parameter: click.Parameter | None, home: Path) -> Any:
    """Checks a value, and returns it as the command line would give it."""
    if isinstance(parameter, click.Option) and parameter.is_flag:
        if not isinstance(value, bool):
            raise ValueError(f"`{key}` must be true or false")
        return value
    is_list = parameter is None or parameter.multiple or parameter.nargs < 0
    if isinstance(value, dict) and parameter is not None and "=" in (parameter.metavar or ""):
        value = [f"{name}={own}" for name, own in value.items()]
    items = value if isinstance(value, list) and is_list else [value]
    if not all(type(item) in (str, int, float) for item in items):
        raise ValueError(f"`{key}` takes {'texts or numbers' if is_list else 'one text or number'}")
    texts = [_located(key, str(item), home) if key in _PATHS else str(item) for item in items]
    try:
        for text in texts if parameter is not None else ():
            parameter.type.convert(text, None, None)  # type: ignore[union-attr]
    except click.BadParameter as error:
        raise ValueError(f"`{key}`: {error.message}") from None
    return texts if is_list else texts[0]


def _located(key: str, text: str, home: Path) -> str:
    is_name = key in _MAY_BE_BUNDLED and text.replace("-", "_").isidentifier()
    is_bundled = is_name and not (home / text).exists()
    return text if is_bundled else os.path.relpath(home / text)
