"""Which variables a statement declares, changes and reads. It goes by names, so it knows of no aliases."""

import functools
from typing import NamedTuple

from mutkern.mutate.tree import Node

BLOCKS = ("compound_statement", "IndentedBlock")
BRANCHES = ("if_statement", "If")
LOOPS = ("for_statement", "while_statement", "do_statement", "For", "While")
_VARIABLES = ("identifier", "Name")
_ASSIGNMENTS = ("assignment_expression", "update_expression", "Assign", "AnnAssign", "AugAssign", "For")
_PARTS = ("subscript_expression", "field_expression", "pointer_expression", "Subscript", "Attribute")
_DECLARATIONS = ("declaration", "parameter_declaration")


class Effects(NamedTuple):
    declared: frozenset[str]  # these did not exist before
    updated: frozenset[str]  # these did. Storing to an element updates the array
    read: frozenset[str]

    @property
    def written(self) -> frozenset[str]:
        return self.declared | self.updated


@functools.lru_cache(maxsize=2**14)
def effects(statement: Node) -> Effects:
    declared, updated, only_written = set[str](), set[str](), set[Node]()
    for node in statement.walk():
        if node.kind in _DECLARATIONS:
            names = [_declared_name(child) for child in node.children if child.role == "declarator"]
            declared.update(name.token or "" for name in names)
            only_written.update(names)
        elif node.kind in _ASSIGNMENTS:
            for name in _assigned_names(node):
                is_new = name.kind == "Name" and node.kind != "AugAssign" and not _exists_before(name, node)
                (declared if is_new else updated).add(name.token or "")
                if operator_of(node) == "=":
                    only_written.add(name)
    read = {n.token or "" for n in statement.walk() if _is_variable(n) and n not in only_written}
    return Effects(frozenset(declared), frozenset(updated - declared), frozenset(read - declared))


def operator_of(statement: Node) -> str:
    """The operator of an assignment, such as `=` or `+=`. It is empty for other code."""
    node = (
        statement.children[0]
        if statement.kind == "expression_statement" and statement.children
        else statement
    )
    if node.kind not in _ASSIGNMENTS:
        return ""
    return (operator.token or "") if (operator := node.child("operator")) else "="


def _is_variable(node: Node) -> bool:
    return node.kind in _VARIABLES and node.role not in ("attr", "keyword")


def _declared_name(declarator: Node) -> Node:
    while declarator.children:
        declarator = declarator.child("declarator") or declarator.children[-1]
    return declarator


def _assigned_names(assignment: Node) -> list[Node]:
    targets = [part for part in assignment.children if part.role in ("left", "argument", "target", "targets")]
    names = []
    for target in targets:
        if target.kind == "Tuple":
            targets += target.children
        elif target.kind in _PARTS:
            targets.append(target.child("argument") or target.children[0])
        elif _is_variable(target):
            names.append(target)
    return names


def _exists_before(name: Node, assignment: Node) -> bool:
    """Whether Python code names a variable before an assignment, in its block or in one around it."""
    for inner in assignment.path_to_root():
        if inner.parent is None or inner.kind == "FunctionDef":
            break
        earlier = inner.parent.children[: inner.parent.children.index(inner)]
        if any(name.token in _surely_named(node) for node in earlier):
            return True
    return False


@functools.lru_cache(maxsize=2**14)
def _surely_named(node: Node) -> frozenset[str]:
    """The variables that exist after some code. Those of a loop, or of only one branch, may not."""
    if node.kind in LOOPS or (node.role == "body" and node.kind in BLOCKS):
        return frozenset()
    if node.kind == "If" and not node.child("orelse"):
        return frozenset()
    return frozenset(inner.token or "" for inner in node.walk() if _is_variable(inner))
