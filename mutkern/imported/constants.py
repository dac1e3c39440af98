"""Reads and changes the integer constants at the top level of a file, where KernelBench keeps its sizes."""

import ast
from collections.abc import Iterator, Mapping

from mutkern.mutate.rewrite import splice

_ARITHMETIC = (ast.BinOp, ast.Constant, ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Pow, ast.LShift)


def constants(source: str) -> dict[str, int]:
    """The positive integer constants of a file, by name. A tuple's element is named like `input_shape_0`."""
    return {name: value for name, value, _ in _assignments(source)}


def with_constants(source: str, values: Mapping[str, int]) -> str:
    """Returns the source with these constants set to new values."""
    lines = source.split("\n")

    def position(line: int, column: int) -> int:
        line_start = sum(len(text) + 1 for text in lines[: line - 1])
        return line_start + len(lines[line - 1].encode()[:column].decode())

    edits = [
        (position(n.lineno, n.col_offset), position(n.lineno, n.end_col_offset or 0), str(values[name]))
        for name, value, n in _assignments(source)
        if values.get(name, value) != value
    ]
    return splice(source, edits)


def _assignments(source: str) -> Iterator[tuple[str, int, ast.expr]]:
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.Assign):
            yield from _leaves(statement.targets[0], statement.value)


def _leaves(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, int, ast.expr]]:
    if isinstance(value, ast.Tuple | ast.List):
        names = [ast.Name(f"{ast.unparse(target)}_{i}") for i in range(len(value.elts))]
        targets = target.elts if isinstance(target, ast.Tuple) else names
        for name, element in zip(targets, value.elts, strict=False):
            yield from _leaves(name, element)
    elif isinstance(target, ast.Name) and all(isinstance(node, _ARITHMETIC) for node in ast.walk(value)):
        number = eval(compile(ast.Expression(value), "<size>", "eval"))
        if type(number) is int and number > 0 and value.lineno == value.end_lineno:
            yield target.id, number, value
