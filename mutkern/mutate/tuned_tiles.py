"""Finds the tile sizes that an autotuner may not choose freely, because one tile must cover a whole axis."""

import functools

from mutkern.mutate.tree import Node

_STEPPING_CALLS = ("range", "static_range", "cdiv", "advance")


def covers_whole_axis(root: Node, value: Node) -> bool:
    """Whether `value` is such a size in a `Config`. Any other size of a tile would be correct too."""
    element, call = value.parent, value.enclosing("Call")
    if element is None or element.kind != "DictElement" or value.role != "value" or call is None:
        return False
    name = (element.children[0].token or "").strip("'\"")
    return _callee(call) == "Config" and name in _unstepped(root)


@functools.lru_cache(maxsize=4)
def _unstepped(root: Node) -> set[str]:
    """The names that end an `arange`, and by which nothing steps or divides."""
    tiles, steps = set[str](), set[str]()
    for node in root.walk():
        if node.kind == "Call" and _callee(node) == "arange":
            tiles.update(node.children[-1].tokens())
        elif (node.kind == "Call" and _callee(node) in _STEPPING_CALLS) or node.kind == "AugAssign":
            steps.update(node.tokens())
        elif node.kind == "Subscript" and node.children[-1].kind == "SimpleString":  # as in meta["BLOCK"]
            steps.update(node.children[-1].tokens())
    return tiles - {token.strip("'\"") for token in steps}


def _callee(call: Node) -> str:
    return (call.children[0].tokens() or [""])[-1]
