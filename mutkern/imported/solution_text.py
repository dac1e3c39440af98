"""Reads from a solution's source which sizes it may have fixed, and which precision it asks for."""

import ast
import re
from dataclasses import dataclass

from mutkern.mutate.embedded import is_cuda

_TILE_NAME = r"(?i:\w*(?:block|tile|thread|warp|chunk|vec|unroll|stages|group_size_|group_m)\w*)|B[A-Z]"
_NUMBER = re.compile(
    rf"(?P<tile>\b(?:{_TILE_NAME})['\"]?(?:: [\w.]+)?[ =:(]+)?(?<![\w.])(?P<value>\d+\.?\d*(?:e-?\d+)?)"
)
# A division that rounds down: one whose dividend does not end as `(n + TILE - 1)` or `(n + 255)` does.
_ROUNDS_DOWN = re.compile(
    rf"([\w.]+|[^\d\s]\)|[(\[]\d*[)\]]) *//? *(?:\w+\[')?(?:{_TILE_NAME}|\d\d+)\b(?!\.)"
)
_INDEX = re.compile(r"(?i)id|off|index|lane|^[ijk]$|^[\d.]+f?$")
_C_COMMENT = re.compile(r"//.*|/\*(?s:.*?)\*/")
_ASKS_FOR_TF32 = r"allow_tf32 = True|matmul_precision\('high'\)|precision = 'tf32'|::tf32|\.tf32|_TF32"
_LARGEST_TILE, _LEAST_FIXED = 4096, 9


@dataclass(frozen=True)
class Numbers:
    """The numbers in a solution. Any of them may stand for a size of the problem."""

    fixed: frozenset[int]  # those that are not the size of a tile, also where written as a reciprocal
    tile: int  # the largest size of a tile
    rounds_down: bool  # it divides by a tile in a way that would drop a tail


def numbers_in(source: str, copied: set[str]) -> Numbers:
    """`copied` names the problem's constants that the solution repeats. They change with it."""
    code, fixed, tiles = _code(source, copied), set[int](), {1}
    for match in _NUMBER.finditer(code):
        value = float(match["value"])
        value = 1 / value if 1e-12 < value < 1 else value
        if not (_LEAST_FIXED <= value < 2**48 and abs(value - round(value)) <= 1e-3 * value):
            continue
        if not match["tile"]:
            fixed.add(round(value))
        if round(value).bit_count() == 1 and value <= _LARGEST_TILE:
            tiles.add(round(value))
    rounds_down = any(not _INDEX.search(dividend) for dividend in _ROUNDS_DOWN.findall(code))
    return Numbers(frozenset(fixed), max(tiles), rounds_down)


def _code(source: str, copied: set[str]) -> str:
    """The Python and CUDA code of a file, without comments, prose and the assignments to `copied`."""
    tree, cuda = ast.parse(source), []
    tree.body = [
        statement
        for statement in tree.body
        if not (isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) in copied)
    ]
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and not node.value.isidentifier():
            cuda += [_C_COMMENT.sub("", node.value)] if is_cuda(node.value) or ";\n" in node.value else []
            node.value = ""
    return "\n".join([ast.unparse(tree), *cuda])


def uses_half(source: str) -> bool:
    return bool(re.search(r"(?<!b)float16|\.half\(\)|__half|kHalf", _code(source, set())))


def uses_tf32(source: str) -> bool:
    """Whether it multiplies in TF32, as `tl.dot` does unless it is told otherwise."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # a file of C++
        return bool(re.search(_ASKS_FOR_TF32, source))
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and re.fullmatch(r"(tl|triton\.language)\.dot", ast.unparse(node.func)):
            words = " ".join(map(ast.unparse, [*node.args[2:], *node.keywords]))
            if not re.search(r"'(ieee|tf32x3)'|allow_tf32=False", words):
                return True
    return bool(re.search(_ASKS_FOR_TF32, _code(source, set())))
