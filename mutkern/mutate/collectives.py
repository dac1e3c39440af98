"""Refuses the edits that would let only some threads reach a wgmma or a `setmaxnreg`.

The GPU answers those with an exception, or with a wait that no step limit can end.
"""

import collections
import functools
import re

from mutkern.mutate import operation_names as op
from mutkern.mutate.cuda import declared_name
from mutkern.mutate.operations import call_name, operations_of
from mutkern.mutate.rewrite import Edit
from mutkern.mutate.tree import Node, ParsedFile

_NEVER_EDITED = (op.REGISTERS, op.SPLIT_BARRIER)
_OF_WARPGROUP = re.compile(r"wgmma|warpgroup|mma_")
_OF_THREAD = re.compile(r"thread_?Id|\b(tid|tidx|thread|lane\w*)\b|(warp|group|wg)_?id|elect", re.IGNORECASE)
_CONTROL = ("if_statement", "for_statement", "while_statement", "do_statement", "switch_statement")
_EXITS = ("return_statement", "break_statement", "continue_statement")
_ASSIGNMENTS = ("init_declarator", "assignment_expression")


class Collectives:
    """The code of a CUDA file that decides which threads run its warpgroup operations."""

    def __init__(self, source: ParsedFile) -> None:
        self._text = source.text
        self._frozen: list[Node] = []  # nothing in these may change
        self._uniform: list[tuple[Node, set[str]]] = []  # these may not come to use the given names
        self._functions: list[Node] = []
        kinds = operations_of(source).kinds
        self._frozen += [node for node, kind in kinds.items() if kind in _NEVER_EDITED]
        by_name = collections.defaultdict[str, set[str]](set)
        for node, kind in kinds.items():
            by_name[_function_name(node)].add(kind)
        # A helper that only arrives at named barriers may have the name of one for an mbarrier.
        self._frozen += [
            node for node in kinds if by_name.get(call_name(node).split(".")[-1]) == {op.SPLIT_BARRIER}
        ]
        found = {
            node: kind in _NEVER_EDITED
            for node, kind in kinds.items()
            if node.kind != "Call"  # Triton decides which warps run what
            and (kind == op.REGISTERS or _OF_WARPGROUP.search(self._code(node).partition(";")[0]))
            and kind in (op.REGISTERS, op.MMA, op.FENCE, op.COMMIT, op.GROUP_WAIT)
        }
        calls = [node for node in source.root.walk() if node.kind == "call_expression"] if found else []
        while names := {_function_name(node) for node in found}:
            if not (more := [n for n in calls if n not in found and call_name(n).split(".")[-1] in names]):
                break
            found |= dict.fromkeys(more, False)
        by_function = collections.defaultdict[Node, dict[Node, bool]](dict)
        for node, is_fixed in found.items():
            by_function[source.enclosing_function(node) or source.root][node] = is_fixed
        for function, inside in by_function.items():
            self._guard(function, inside)

    def _code(self, node: Node) -> str:
        return self._text[node.start : node.end]

    def _guard(self, function: Node, collectives: dict[Node, bool]) -> None:
        self._functions.append(function)
        nodes, values = list(function.walk()), collections.defaultdict[str, list[Node]](list)
        for node in nodes:
            if node.kind in _ASSIGNMENTS and (name := node.children[0].token):
                values[name].append(node)
        varying = {word for word in function.tokens() if _OF_THREAD.search(word) and word.isidentifier()}
        while more := {
            name
            for name, assigned in values.items()
            if name not in varying and any(varying.intersection(node.tokens()) for node in assigned)
        }:
            varying |= more
        last = max(node.end for node in collectives)
        exits = {node: False for node in nodes if node.kind in _EXITS and node.start < last}
        pending = [
            (part, is_fixed)
            for node, is_fixed in (exits | collectives).items()
            for outer in node.path_to_root()
            if outer.kind in _CONTROL
            for part in outer.children
            if part.role in ("initializer", "condition", "update")
        ]
        seen = set()
        for part, is_fixed in pending:
            if (part, is_fixed) in seen:
                continue
            seen.add((part, is_fixed))
            if is_fixed or varying.intersection(part.tokens()):
                self._frozen.append(part)
            else:
                self._uniform.append((part, varying))
            for word in set(part.tokens()):
                pending += [(node, is_fixed) for node in values.get(word, ()) if node.start < last]

    def allow(self, edit: Edit) -> bool:
        start, end, new = edit
        # The narrowest edit may begin or end in the middle of a name.
        before, after = (
            re.split(r"\W", self._text[max(0, start - 80) : start]),
            re.split(r"\W", self._text[end : end + 80]),
        )
        words = set(re.findall(r"\w+", f"{before[-1]}{new}{after[0]}"))

        def touches(node: Node) -> bool:
            return start <= node.end and node.start <= end

        if any(map(touches, self._frozen)):
            return False
        if new.count("return") > self._text.count("return", start, end) and any(
            map(touches, self._functions)
        ):
            return False
        return not any(
            touches(node) and (words & names or any(map(_OF_THREAD.search, words)))
            for node, names in self._uniform
        )


def _function_name(node: Node) -> str:
    return declared_name(node.enclosing("function_definition")).lower()


collectives_of = functools.lru_cache(maxsize=4)(Collectives)
