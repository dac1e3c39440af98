"""Tells the launch of a Triton function from other calls that are written `name[key](...)`."""

from mutkern.mutate.tree import Node

_GIVE_COMPILED = ("warmup", "compile", "run", "get", "setdefault")


class Launches:
    """What the assignments of one Python file say about the things that it launches."""

    def __init__(self, root: Node) -> None:
        self._values: dict[str, list[Node]] = {}
        for node in root.walk():
            if node.kind in ("Assign", "AnnAssign", "NamedExpr") and (value := node.child("value")):
                for target in (child for child in node.children if child.role in ("target", "targets")):
                    for name in target.children if target.kind == "Tuple" else [target]:
                        self._values.setdefault(_last_name(name), []).append(value)

    def takes_options(self, call: Node) -> bool:
        """Whether a call compiles its kernel as needed. A kernel that was kept compiled takes no keywords."""
        if call.kind != "Call" or call.children[0].kind != "Subscript":
            return False
        kernel = call.children[0].children[0]
        values = self._values.get(_last_name(kernel), [])
        if any(value.kind in ("Dict", "DictComp", "List", "ListComp") for value in values):
            return False  # a table of functions
        return any(child.kind.startswith("Arg") and child.kind != "Arg*" for child in call.children) or (
            not any(map(_may_be_compiled, (kernel, *values)))
        )


def _last_name(node: Node) -> str:
    return (node.children[-1] if node.kind == "Attribute" else node).token or ""


def _may_be_compiled(value: Node) -> bool:
    """Whether a value is the result of a launch or a compilation, or comes out of a cache."""
    if value.kind == "Call":
        return value.children[0].kind == "Subscript" or _last_name(value.children[0]) in _GIVE_COMPILED
    return value.kind == "Subscript"
