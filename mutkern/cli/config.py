"""Defaults for the options, from [tool.mutkern] in the nearest pyproject.toml."""

import os
import tomllib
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
_ABOUT_THE_CORPUS = ("corpus", "solution", "size", "range", "max-elements", "rules", "device", "jobs")
_ABOUT_THE_GATE = ("min-detection", "max-false-kills", "baseline", "allow-new-silences")
_ABOUT_THE_OUTCOME = (*_ABOUT_THE_GATE, "format", "annotations")
_ABOUT_THE_SUBJECT = (*_ABOUT_THE_CORPUS, "mutate", "precision")
_SHARED_KEYS = {
    **dict.fromkeys(("merge", "report"), _ABOUT_THE_OUTCOME),
    **dict.fromkeys(("list", "show"), _ABOUT_THE_SUBJECT),
    "replay": (*_ABOUT_THE_SUBJECT, "checker", "command", "accept", "reject", "pytest-args"),
}


def defaults(group: click.Group, name: str) -> dict[str, Any]:
    """Reads the defaults of the command `name`. The keys are those of `audit`; other commands share some."""
    path, table = _find()
    known = {_key(p): p for p in group.commands["audit"].params if _key(p) not in _NOT_SETTINGS}
    try:
        require_known("key", table, [*known, "pytest-args"])
        values = {key: _converted(key, value, known.get(key), path.parent) for key, value in table.items()}
    except (ValueError, click.BadParameter) as error:
        raise MutkernError(f"{path}: in [tool.mutkern], {error}") from None
    shared = _SHARED_KEYS.get(name, _ABOUT_THE_CORPUS) if name != "audit" else values
    own = {_key(parameter): str(parameter.name) for parameter in group.commands[name].params}
    source = {"source": values["out"]} if name == "report" and "out" in values else {}
    return source | {own.get(key, key): value for key, value in values.items() if key in shared}


def _key(parameter: click.Parameter) -> str:
    return "checker" if isinstance(parameter, click.Argument) else parameter.opts[-1].lstrip("-")


def _find() -> tuple[Path, dict[str, Any]]:
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (path := folder / "pyproject.toml").is_file() and "mutkern" in (text := read_text(path)):
            try:
                table = tomllib.loads(text).get("tool", {}).get("mutkern")
            except (tomllib.TOMLDecodeError, AttributeError, RecursionError) as error:
                raise MutkernError(f"{path}: {error}") from None
            if isinstance(table, dict):
                return path, {key.replace("_", "-"): value for key, value in table.items()}
        if (folder / ".git").exists():
            break
    return Path(), {}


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
