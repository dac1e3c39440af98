"""Reads a CUDA or C++ file for its launch code, which is the language "cpp" of the rules."""

import functools
import re

from mutkern.mutate.cuda import CudaSource, declared_name
from mutkern.mutate.cuda_macros import blank
from mutkern.mutate.cuda_parts import is_host_function
from mutkern.mutate.launch_code import HostFunction, Parameters
from mutkern.mutate.tree import Node

_SHAPE = re.compile(
    r"(?P<type>(?:\b(?:static|const|constexpr)\s+)*\bdim3\s+(?:const\s+)?)"
    r"(?P<first>\w+)\s*(?:(?P<braces>=?\s*\{[^{};]*\})|\([^{};]*\))\s*;"
)
_NEXT_SHAPE = re.compile(r"\)\s*,\s*(\w+)\s*\(")
_OPTIONAL_CAST = re.compile(r"\b[A-Z][A-Z_]+\(\([\w\s*]+\)\)(?=\s*\w)")  # as in `ROCM_ONLY((void *)) kernel`
# With half its threads, such a kernel may wait in hardware, where no step limit can end it.
_COUNTS_ON_ITS_WARPS = re.compile(
    r"wgmma|warpgroup|setmaxnreg|sm_?(90|100)|kittens|cutlass|bar(rier)?\.sync", re.I
)
_HELPER_DEPTH = 3


class CppSource(CudaSource):
    """A file of which only launch code is mutated."""

    def __init__(self, text: str) -> None:
        # `dim3 grid(a * b, c);` could declare a function, so every such declaration is parsed as a call.
        self._shapes: set[int] = set()
        parsed = _SHAPE.sub(self._as_call, text)
        super().__init__(text, True, blank(parsed, [cast.span() for cast in _OPTIONAL_CAST.finditer(text)]))

    def _as_call(self, shape: re.Match[str]) -> str:
        start, code = shape.start(), shape[0]
        self._shapes.add(shape.start("first"))
        self._shapes.update(start + later.start(1) for later in _NEXT_SHAPE.finditer(code))
        if shape["braces"]:
            code = code[: shape.start("braces") - start] + re.sub(r"^=", " ", shape["braces"])
            code = code.translate(str.maketrans("{}", "()")) + shape.string[shape.end("braces") : shape.end()]
        return blank(code, [(0, len(shape["type"]))])

    @functools.cached_property
    def launchers(self) -> dict[Node, HostFunction]:
        """The host functions that launch a kernel, directly or through others of this file."""
        functions = [node for node in self.root.walk() if is_host_function(node)]
        helpers: dict[str, Parameters] = {}
        for _ in range(_HELPER_DEPTH):
            found = {f: HostFunction(f, _full_name(f), self._shapes, helpers) for f in functions}
            names = [self.function_of(function) for function in functions]
            known, helpers = helpers, {}
            for name, host in zip(names, found.values(), strict=True):
                if host.is_helper:  # overloads may order their parameters differently
                    helpers[name] = host.parameters if names.count(name) == 1 else {}
            if helpers == known:
                break
        return {function: host for function, host in found.items() if host.launches}

    @functools.cached_property
    def _roles(self) -> dict[Node, set[str]]:
        return {node: facts for host in self.launchers.values() for node, facts in host.roles.items()}

    def function_of(self, node: Node) -> str:
        return declared_name(self.enclosing_function(node))

    def language_of(self, node: Node) -> str | None:
        return "cpp" if node in self._roles else None

    def facts(self, node: Node, guess: bool = False) -> set[str]:
        facts = super().facts(node, guess) | self._roles.get(node.stands_for or node, set())
        if "shared-size" in facts and "MaxDynamicSharedMemorySize" not in self.text:
            facts.add("default-limit")
        if "block-size" in facts and _COUNTS_ON_ITS_WARPS.search(self.text):
            facts.remove("block-size")
        return facts


def _full_name(function: Node) -> str:
    """A function's name, after those of its namespaces and classes, which may say that it is a test."""
    scopes = [outer.child("name") for outer in function.path_to_root()]
    declarator = function.child("declarator")
    scopes.append(declarator and declarator.child("declarator"))
    return " ".join(
        [*(word for scope in scopes if scope for word in scope.tokens()), declared_name(function)]
    )
