"""Sizes written as formulas of a problem's dimensions, such as "N+1" or "cdiv(K,32)"."""

import ast
import functools
import operator
from collections.abc import Callable, Mapping

from mutkern.errors import MutkernError

_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}
_FUNCTIONS: dict[str, Callable[[int, int], int]] = {"cdiv": lambda a, b: -(-a // b), "min": min}


@functools.cache
def _parse(formula: str) -> ast.expr:
    return ast.parse(formula, mode="eval").body


@functools.cache
def names_in(formula: str | int) -> tuple[str, ...]:
    """Returns the dimensions in a formula, from left to right. Raises MutkernError for an invalid formula."""
    names: dict[str, None] = {}
    try:
        _evaluate(_parse(str(formula)), lambda name: names.setdefault(name) or 2**20 + 3 ** len(names))
    except (SyntaxError, ValueError, ZeroDivisionError):
        raise MutkernError(
            f"{formula!r} is not a size: use dimensions, whole numbers, + - * //, cdiv(a,b) and min(a,b), "
            "without spaces"
        ) from None
    return tuple(names)


def evaluate(formula: str | int, dims: Mapping[str, int]) -> int:
    """Returns the value of a formula for these sizes of the dimensions."""
    return _evaluate(_parse(str(formula)), dims.__getitem__)


def _evaluate(node: ast.expr, size_of: Callable[[str], int]) -> int:
    match node:
        case ast.Constant(value=int(number)):
            return number
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_evaluate(operand, size_of)
        case ast.Name(id=name):
            return size_of(name)
        case ast.BinOp(left=a, op=op, right=b) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_evaluate(a, size_of), _evaluate(b, size_of))
        case ast.Call(func=ast.Name(id=name), args=[a, b], keywords=[]) if name in _FUNCTIONS:
            return _FUNCTIONS[name](_evaluate(a, size_of), _evaluate(b, size_of))
    raise ValueError
