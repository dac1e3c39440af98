"""Reads the Python file of a checker or a timer. It needs no torch, so a mistake is reported at once."""

import ast
import sys
from collections.abc import Mapping
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from mutkern.errors import MutkernError, describe
from mutkern.files import bundled_checkers, read_text

# Importing one of these makes no other package importable.
_PLAIN_PACKAGES = {*sys.stdlib_module_names, "mutkern", "numpy", "torch", "triton"} - {"site"}


def read_script(given: Path, presets: Mapping[str, Path], kind: str) -> tuple[Path, str]:
    """Returns the path and the text of a file, or of a preset if it is given the bare name of one."""
    path = given
    if (name := str(given).replace("-", "_")).isidentifier() and not given.is_file():
        if name not in presets and not given.exists():
            raise MutkernError(f"{given}: no such file. The bundled {kind}s are: {', '.join(presets)}")
        path = presets.get(name, given)
    if path.is_dir():
        raise MutkernError(
            f"{path}: a {kind} is a file" + ". For a folder of tests, use --mutate" * (kind == "checker")
        )
    text = read_text(path)
    try:
        compile(text, str(path), "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise MutkernError(describe(error, path)) from None
    return path, text


def read_checker(given: Path) -> tuple[Path, str]:
    path, text = read_script(given, bundled_checkers(), "checker")
    nodes = list(ast.walk(ast.parse(text)))
    words = {
        getattr(node, field, None) for node in nodes for field in ("name", "asname", "id", "arg", "attr")
    }
    words |= {node.value for node in nodes if isinstance(node, ast.Constant)}
    if words.isdisjoint(("check", "*", "exec", "globals")):  # otherwise only running it can tell
        raise no_check_function(path)
    return path, text


def require_first_imports(path: Path, text: str) -> None:
    """Raises if a module is missing that the file imports before any code which could provide it."""
    tree = ast.parse(text)
    for node in tree.body[ast.get_docstring(tree) is not None :]:
        if isinstance(node, ast.ImportFrom) and node.module and not node.level:
            modules = [node.module]
        elif isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        else:
            return
        for name in (module.partition(".")[0] for module in modules):
            if name in _PLAIN_PACKAGES:
                continue
            if (
                name in sys.modules
                or find_spec(name)
                or PathFinder.find_spec(name, [str(path.resolve().parent)])
            ):
                return
            raise MutkernError(f"{path}:{node.lineno}: ModuleNotFoundError: No module named {name!r}")


def no_check_function(path: Path) -> MutkernError:
    return MutkernError(f"{path}: it must define a function check(kernel) or check(kernel, problem)")


def require_tests(tests: list[str]) -> None:
    if missing := [test for test in tests if not Path(test.partition("::")[0]).exists()]:
        raise MutkernError(f"{missing[0]}: no such file or folder")
