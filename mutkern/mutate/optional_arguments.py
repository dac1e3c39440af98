"""Finds the arguments that a Python call can do without. Leaving out another one would only raise."""

import functools

from mutkern.mutate.tree import Node


def is_optional(root: Node, node: Node) -> bool:
    """Whether a call still runs without an argument. `node` is its keyword, or the last positional one.

    The signature decides, if the file has it. Otherwise a keyword counts as optional unless it only passes on
    a plain variable that the calling function needs too.
    """
    argument = node.parent if node.role == "keyword" else node
    if argument is None or (call := argument.parent) is None or call.kind != "Call":
        return False
    function = _functions(root).get(call.children[0].token or "")
    if node.role == "args":
        given = call.children[1:]
        if function is None or node is not given[-1] or any(part.kind.startswith("Arg") for part in given):
            return False
        return list(_parameters(function).values())[len(given) - 1 : len(given)] == [True]
    if function is not None:
        return _parameters(function).get(node.token or "", False)
    value, caller = argument.children[-1], node.enclosing("FunctionDef")
    return value.kind != "Name" or _parameters(caller).get(
        value.token or "", value.token in ("True", "False")
    )


@functools.lru_cache(maxsize=4)
def _functions(root: Node) -> dict[str, Node]:
    named = (
        (node.child("name"), node)
        for node in root.walk()
        if node.kind == "FunctionDef" and not node.enclosing("ClassDef")
    )
    return {name.token or "": function for name, function in named if name}


def _parameters(function: Node | None) -> dict[str, bool]:
    """Whether each parameter has a default."""
    parameters = function.child("params") if function else None
    return {
        parameter.children[0].token or "": parameter.child("default") is not None
        for parameter in (parameters.children if parameters else ())
        if parameter.kind == "Param"
    }
