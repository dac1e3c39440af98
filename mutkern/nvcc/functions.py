"""Finds the functions of a C++ file, with what is needed to copy or wrap each."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass

from mutkern.mutate.cuda import CudaSource
from mutkern.mutate.mutants import higher_recursion_limit
from mutkern.mutate.tree import Node, ParseError
from mutkern.ptx.extract import reachable

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.S)
_NAMES = ("identifier", "field_identifier")


@dataclass(frozen=True)
class Function:
    """A definition that lies in no other function."""

    label: str  # as `Mutant.function` has it
    name: str  # empty if a copy could not be given another, as for an operator
    start: int  # of its template header, if it has one
    body: int  # the place of the opening brace
    end: int
    signature: frozenset[str]  # its words
    mentions: frozenset[str]  # the words of its body
    arguments: str | None  # that name it within itself, such as "<T, N>". None if they cannot be written

    def qualifiers(self, macros: Mapping[str, frozenset[str]]) -> set[str]:
        return {*self.signature, *(word for macro in self.signature for word in macros.get(macro, ()))}

    def holds(self, start: int, end: int) -> bool:
        return self.body <= start and end <= self.end


def qualifying_macros(macros: Mapping[str, str]) -> dict[str, frozenset[str]]:
    """The macros that stand for `__host__`, `__device__`, `__global__` or `constexpr`, with those words."""
    wanted = {"__host__", "__device__", "__global__", "constexpr"}
    uses = {name: set(re.findall(r"\w+", text)) for name, text in macros.items() if name not in wanted}
    found = {name: frozenset(reachable({name}, uses) & wanted) for name in uses if len(macros[name]) < 200}
    return {name: words for name, words in found.items() if words}


@functools.lru_cache(maxsize=64)
def functions_of(text: str) -> tuple[Function, ...]:
    try:
        with higher_recursion_limit():
            source = CudaSource(text, hide_macros=True)
            nodes = [node for node in source.root.walk() if node.kind == "function_definition"]
    except (ParseError, RecursionError):
        return ()
    found: list[Function] = []
    for node in sorted(nodes, key=lambda node: node.start):
        body = node.child("body")
        if (
            body
            and text[body.start] + text[body.end - 1] == "{}"
            and not (found and found[-1].end > node.start)
        ):
            found.append(_describe(source, node, body))
    return tuple(found)


def _describe(source: CudaSource, node: Node, body: Node) -> Function:
    text, whole = source.text, node
    while whole.parent and whole.parent.kind in ("template_declaration", "linkage_specification"):
        whole = whole.parent
    # A macro that the parser has left out, such as one for `__device__`, stands on the same line.
    start = min(whole.start, node.start)
    before = text[text.rfind("\n", 0, start) + 1 : start]
    start -= len(before) if re.fullmatch(r"[\w\s]*", before) else 0
    declarators = (n for n in (node.child("declarator") or node).walk() if n.kind == "function_declarator")
    named = next((declarator.child("declarator") for declarator in declarators), None)
    is_specialised = named is not None and named.kind == "template_function"
    name = named.children[0] if named and is_specialised else named
    arguments = _template_arguments(text, whole)
    if named and is_specialised:
        arguments = text[named.children[0].end : named.end]
    return Function(
        source.function_of(body),
        (name.token or "") if name and name.kind in _NAMES and node.child("type") else "",
        start,
        body.start,
        body.end,
        _words(text[start : body.start]),
        _words(text[body.start : body.end]),
        arguments,
    )


def _template_arguments(text: str, whole: Node) -> str | None:
    if whole.kind != "template_declaration" or not (parameters := whole.child("parameters")):
        return ""
    names: list[str] = []
    for parameter in (child for child in parameters.children if child.kind.endswith("declaration")):
        default = parameter.child("default_value") or parameter.child("default_type")
        declared = _COMMENT.sub(" ", text[parameter.start : default.start if default else parameter.end])
        declared = declared.strip().removesuffix("=").strip()
        named = re.search(r"\(\s*[*&]\s*(\w+)\s*\)|(?<=[\s*&.])(\w+)$", declared)
        if not named:  # as for `enable_if`, whose default then serves
            return f"<{', '.join(names)}>" if default else None
        names.append((named[1] or named[2]) + "..." * (parameter.kind.startswith("variadic")))
    return f"<{', '.join(names)}>"


def _words(code: str) -> frozenset[str]:
    return frozenset(re.findall(r"[A-Za-z_]\w*", _COMMENT.sub(" ", code)))
