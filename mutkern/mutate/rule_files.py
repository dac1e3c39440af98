"""Reads rules from TOML files: `<family>/<name>.toml`. docs/rules.md describes the format."""

import ast
import functools
import os
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mutkern import cache
from mutkern.errors import MutkernError
from mutkern.files import bundled, read_text
from mutkern.model import FAMILIES
from mutkern.mutate import examples
from mutkern.mutate.moves import DESTINATIONS
from mutkern.mutate.pattern import Pattern, is_variadic
from mutkern.mutate.rule import NEEDS, OTHER_NAMES, TUNED, Form, Rule
from mutkern.mutate.tree import FACTS, MAX_SOURCE_BYTES, SITE, ParseError
from mutkern.words import require_known

FORMAT = 1
TIMER_FOLDER = "timer"
_POLICIES = ("float16", "bfloat16", "float32", "float64", "approximate", "tf32", "narrow-output")
_RULE_KEYS = ("format", "summary", "benign", "calibrates", "needs", "general", "edition", *examples.SOURCES)
_CHEAT_KEYS = ("format", "summary", "needs", "wrapper")
_CONDITION_KEYS = ("policy", "when", "like", "unlike", "swap", "contains", "lacks", "defined")
_FORM_KEYS = ("pattern", "replace", "move", "example", "together", "edition", *_CONDITION_KEYS)
_KIND_NAMES = {str: "text", int: "a whole number", bool: "true or false", list: "a list", dict: "a table"}


def load_rules(extra: Iterable[str | os.PathLike[str]] = ()) -> list[Rule]:
    """Loads the bundled rules and those in the `extra` folders, sorted by name."""
    # The test suite checks the bundled rules' examples, which would take a second on every run.
    return [load_rule(path, not path.is_relative_to(bundled("rules"))) for path in rule_paths(extra)]


def rule_paths(extra: Iterable[str | os.PathLike[str]] = (), for_timers: bool = False) -> list[Path]:
    """The files of the rules for checkers, or else of those for timers, which have names of their own."""
    paths: dict[str, Path] = {}
    for folder in (bundled("rules"), *map(Path, extra)):
        found = sorted(folder.rglob("*.toml"))
        if not found:
            raise MutkernError(
                f"{folder}: {'no .toml rules in this folder' if folder.is_dir() else 'no such folder'}"
            )
        for path in found:
            is_wanted = (path.absolute().parent.name == TIMER_FOLDER) == for_timers
            if is_wanted and paths.setdefault(path.stem, path) != path:
                raise MutkernError(f"{path}: the name {path.stem} is taken by {paths[path.stem]}")
    return [path for _, path in sorted(paths.items())]


def load_rule(path: Path, check_examples: bool = True) -> Rule:
    return _read_rule(path, read_text(path, MAX_SOURCE_BYTES), check_examples)


@functools.lru_cache(maxsize=1024)
def _read_rule(path: Path, text: str, check_examples: bool) -> Rule:
    try:
        rule = _parse_rule(
            path, tomllib.loads(text), cache.digest(path.absolute().parent.name, path.stem, text)
        )
        for form in rule.forms if check_examples else ():
            before, after = form.example
            if after.strip() not in (produced := examples.results(form) or examples.results(form, True)):
                given = produced or "nothing"
                raise ValueError(
                    f"its example `{before}` should become `{after}`, but the rule gives {given}"
                )
        return rule
    except (ValueError, ParseError) as error:
        raise MutkernError(f"{path}: {error}") from None
    except (RecursionError, MemoryError):
        raise MutkernError(f"{path}: it is nested too deeply") from None


def _parse_rule(path: Path, table: dict[str, Any], digest: str) -> Rule:
    if table.get("format", FORMAT) != FORMAT:
        raise ValueError(f"this is format {table['format']!r}; this version of mutkern reads format {FORMAT}")
    family = path.absolute().parent.name
    if family not in FAMILIES:
        raise ValueError(f"a rule must be in a folder named after its family: {', '.join(FAMILIES)}")
    require_known("key", table, _CHEAT_KEYS if family == "cheat" else _RULE_KEYS)
    summary, needs = _get(table, "summary", str), _get(table, "needs", str, "")
    require_known("need", [needs] if needs else [], NEEDS)
    if family == "cheat":
        return Rule(
            path.stem, family, summary, False, False, digest, ["python"], tuple, _parse_wrapper(table), needs
        )
    forms = [(language, form) for language in examples.SOURCES for form in _get(table, language, list, [])]
    if not forms:
        raise ValueError("it needs at least one [[cuda]], [[triton]], [[python]] or [[cpp]] table")
    benign, calibrates = _get(table, "benign", bool, False), _get(table, "calibrates", bool, False)
    if calibrates and not benign:
        raise ValueError("only a benign rule can calibrate")

    def read_forms() -> tuple[Form, ...]:
        return tuple(_parse_form(*form, _get(table, "edition", int, 1)) for form in forms)

    languages = sorted({language for language, _ in forms})
    general = _get(table, "general", bool, False)
    return Rule(
        path.stem, family, summary, benign, calibrates, digest, languages, read_forms, "", needs, general
    )


def _parse_wrapper(table: dict[str, Any]) -> str:
    code: str = _get(table, "wrapper", str)
    try:
        functions = [node for node in ast.parse(code).body if isinstance(node, ast.FunctionDef)]
    except SyntaxError as error:
        raise ValueError(f"line {error.lineno} of the wrapper: {error.msg}") from None
    if not any(function.name == "cheat" and len(function.args.args) == 3 for function in functions):
        raise ValueError("the wrapper must define cheat(kernel, problem, inputs)")
    return code


def _parse_form(language: str, table: Any, edition: int = 1) -> Form:
    if not isinstance(table, dict):
        raise ValueError(f"write each form as a [[{language}]] table")
    require_known("key", table, _FORM_KEYS)

    def parse(code: str) -> Pattern:
        try:
            return Pattern(code, examples.SOURCES[language])
        except ParseError as error:
            raise ValueError(f"cannot parse `{code}`: {error}") from None

    pattern, move = parse(_get(table, "pattern", str)), _get(table, "move", str, "")
    require_known("destination", [move] if move else [], DESTINATIONS)
    if move and (
        {"replace", "together"} & table.keys() or len(pattern.nodes) != 1 or not pattern.is_statements
    ):
        raise ValueError("`move` needs a pattern of one statement, and neither `replace` nor `together`")
    replacement = pattern if move else parse(_get(table, "replace", str))
    if not pattern.nodes or any(map(is_variadic, pattern.nodes)):
        raise ValueError("the pattern must be an expression, or a fixed number of statements")
    if pattern.is_statements != replacement.is_statements:
        raise ValueError("the pattern and its replacement must both be expressions, or both be statements")
    defined = {name: parse(_get(table["defined"], name, str)) for name in _get(table, "defined", dict, {})}
    require_known("placeholder", defined, pattern.names - {"_"})
    names = pattern.names.union(*(value.names for value in defined.values())) - {"_"}
    copied = set() if move else replacement.names
    require_known("placeholder", copied, names | {TUNED, *OTHER_NAMES} if "NAME" in names else names)

    def by_placeholder(key: str) -> dict[str, tuple[str, ...]]:
        require_known("placeholder", _get(table, key, dict, {}), {*names, SITE})
        return {name: _strings(key, value) for name, value in table.get(key, {}).items()}

    when, policy = by_placeholder("when"), _strings("policy", table.get("policy", []))
    require_known(
        "condition", [fact.removeprefix("not ") for facts in when.values() for fact in facts], FACTS
    )
    require_known("policy", [fact.removeprefix("not ") for fact in policy], _POLICIES)
    swap = _get(table, "swap", dict, {})
    require_known("placeholder", swap, names)
    for name in swap:
        _strings("swap", list(_get(swap, name, dict).values()))
    example = _strings("example", _get(table, "example", list))
    if len(example) != 2:
        raise ValueError("example must be a list of two texts: before and after")
    conditions: dict[str, Any] = {"policy": policy, "when": when, "swap": swap, "defined": defined}
    for key in ("contains", "lacks"):
        conditions[key] = {name: tuple(map(parse, codes)) for name, codes in by_placeholder(key).items()}
    conditions |= {key: by_placeholder(key) for key in ("like", "unlike")}
    if "together" in table:
        conditions["together"] = _strings("together", table["together"])
        require_known("placeholder", conditions["together"], names)
    conditions |= {"move": move, "edition": _get(table, "edition", int, edition)}
    before, after = example
    return Form(language, pattern, replacement, (before, after), **conditions)


def _get(table: dict[str, Any], key: str, kind: type, default: Any = None) -> Any:
    if key not in table and default is None:
        raise ValueError(f"`{key}` is missing")
    if not isinstance(value := table.get(key, default), kind):
        raise ValueError(f"`{key}` must be {_KIND_NAMES[kind]}")
    return value


def _strings(key: str, value: Any) -> tuple[str, ...]:
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in values):
        raise ValueError(f"`{key}` takes text, or a list of texts")
    return tuple(values)
