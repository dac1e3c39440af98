"""Draws Triton kernel files that have tests from a folder of libraries, and prints them as JSON.

python benchmarks/libraries/draw.py LIBRARIES > drawn.json

The libraries take turns in the order of their folders' names, so the draw depends on those.
"""

import ast
import itertools
import json
import random
import re
from collections.abc import Iterator
from pathlib import Path

import click

SEED, FILES = 0, 30
# Code for other vendors' devices, and code that is not part of the library.
ELSEWHERE = re.compile(r"backends?|benchmarks?|examples|legacy|tutorials|third_party|tests?|docs")


def kernel_files(root: Path) -> Iterator[Path]:
    for path in sorted(root.rglob("*.py")):
        is_own = not any(map(ELSEWHERE.fullmatch, path.relative_to(root).parts[:-1]))
        if is_own and re.search(r"^@triton\.jit", path.read_text(), re.MULTILINE):
            yield path.relative_to(root)


def tests_in(root: Path) -> dict[Path, ast.Module]:
    paths = (path for folder in ("test", "tests") for path in sorted((root / folder).rglob("*.py")))
    named = (path for path in paths if re.fullmatch(r"test_.*|.*_test", path.stem))
    return {path.relative_to(root): ast.parse(path.read_text()) for path in named}


def words_for(file: Path, defined: set[str], test: Path, tree: ast.Module) -> tuple[int, list[str]] | None:
    """How closely a test file belongs to a kernel file, and the words by which its tests name that file."""
    module, stem = (
        ".".join(file.with_suffix("").parts).removeprefix("src."),
        file.stem.removesuffix("_kernels"),
    )
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    above = (node for node in imports if f"{module}.".startswith(f"{node.module}."))
    words = [alias.asname or alias.name for node in above for alias in node.names if alias.name in defined]
    is_named = bool(re.fullmatch(rf"test_{stem}(_layers?)?|{stem}_test", test.stem))
    marks = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and node.attr == stem)
    words += {f"mark.{stem}" for node in marks if ast.unparse(node.value) == "pytest.mark"}
    return (2 * bool(words) + is_named, sorted(set(words))) if words or is_named else None


def tested_files(root: Path) -> Iterator[dict[str, object]]:
    tests = tests_in(root)
    for file in kernel_files(root):
        body = ast.parse((root / file).read_text()).body
        defined = {node.name for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
        found = {
            test: match for test, tree in tests.items() if (match := words_for(file, defined, test, tree))
        }
        if found:
            test = max(found, key=lambda test: (found[test][0], len(found[test][1])))
            yield {"library": root.name, "file": str(file), "tests": str(test), "words": found[test][1]}


@click.command(help=__doc__)
@click.argument("libraries", type=click.Path(exists=True, path_type=Path))
def main(libraries: Path) -> None:
    shuffled = []
    for root in sorted(libraries.iterdir()):
        random.Random(SEED).shuffle(files := list(tested_files(root)))
        click.echo(f"{root.name}: {len(files)} files with tests", err=True)
        shuffled.append(files)
    in_turn = (file for files in itertools.zip_longest(*shuffled) for file in files if file)
    click.echo(json.dumps(list(itertools.islice(in_turn, FILES)), indent=1))


if __name__ == "__main__":
    main()
