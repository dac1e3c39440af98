"""Finds the launches in a C++ host function, and the code that feeds them.

A file often holds its own checker, which must never be mutated. So only what is recognised here may change.
"""

import collections
import re
from collections.abc import Container, Iterator, Mapping

from mutkern.mutate.names import words
from mutkern.mutate.tree import Node

GRID, BLOCK, SHARED, STREAM = _CONFIGURATION = ("grid", "block", "shared", "stream")
Parameters = Mapping[int, str]  # the part of a launch's configuration that each argument gives

_RUNTIME: dict[str, Parameters] = {
    name: {1: GRID, 2: BLOCK, 4: SHARED, 5: STREAM}
    for name in ("cudaLaunchKernel", "cudaLaunchCooperativeKernel")
}
_FIELDS = {"gridDim": GRID, "blockDim": BLOCK, "dynamicSmemBytes": SHARED, "stream": STREAM}
_REFERENCE_WORDS = {"cpu", "ref", "reference", "golden", "expected"}
_CHECKING_WORDS = {"verify", "validate", "compare", "allclose", *_REFERENCE_WORDS}
_TEST_WORDS = {"main", "test", "tests", "check", "bench", "benchmark", *_CHECKING_WORDS}
_CHECKING = re.compile(r"(EXPECT|ASSERT)_[A-Z_]+|REQUIRE|cudaMemcpyDeviceToHost|cudaMallocManaged")
_NOT_LAUNCHING = re.compile(r"cu(da|blas|dnn)?(?!LaunchKernelEx)[A-Z].*|.*(CHECK|[gG]uard|[aA]lloc).*")
_MEMORY = re.compile(r"cuda(Memset|Malloc)(Async)?|(new_)?(zeros|empty)(_like)?|zero_")
_ATTRIBUTE = re.compile(r"cudaFuncSetAttribute|\w*SET_SHARED_MEM\w*")


def callee(call: Node) -> str:
    """The name of what a call calls, without its scope, object and template arguments."""
    node = call.children[0]
    while node.children:
        node = node.child("name") or node.child("field") or node.children[-1]
    return node.token or ""


def arguments(call: Node) -> list[Node]:
    return call.children[-1].children


def _chevrons(call: Node) -> list[Node]:
    syntax = next((child for child in call.children if child.kind == "kernel_call_syntax"), None)
    return syntax.children[1:-1] if syntax else []


def _is_stream(node: Node) -> bool:
    if node.kind not in ("identifier", "field_expression", "call_expression"):
        return False
    name = callee(node) if node.kind == "call_expression" else (node.tokens() or [""])[-1]
    return words(name)[-1:] == ("stream",)


class HostFunction:
    """The launch code of one function. `roles` holds each node that may be edited, with its facts.

    `shapes` are the calls that stand for declarations of a `dim3`. `helpers` are the file's launching
    functions, as far as they are known.
    """

    def __init__(
        self, function: Node, name: str, shapes: Container[int], helpers: Mapping[str, Parameters]
    ) -> None:
        self.roles = collections.defaultdict[Node, set[str]](set)
        self.parameters: dict[int, str] = {}
        self._shapes, self._helpers = shapes, helpers
        self._nodes = list((function.child("body") or function).walk())
        self._calls = [node for node in self._nodes if node.kind == "call_expression"]
        declared = (function.child("declarator") or function).walk()
        signature = next((node.children for node in declared if node.kind == "parameter_list"), [])
        self._signature = {_declared_name(node): (i, node) for i, node in enumerate(signature)}
        self._is_test = bool(_TEST_WORDS.intersection(words(name))) or self._checks()
        self._followed: set[tuple[Node, str]] = set()
        self._configured: set[Node] = set()
        is_reference = _REFERENCE_WORDS.intersection(words(name))
        self.launches = [] if is_reference else [call for call in self._calls if self._is_launch(call)]
        parts = [part for call in self.launches for part in self._configuration(call)]
        parts += self._configuration_objects() if self.launches else ()
        self._configured.update(node for part, _ in parts for node in part.walk())
        for part, role in parts:
            self._mark(part, role)
        if self.launches and not self._is_test:
            self._mark_calls()

    @property
    def is_helper(self) -> bool:
        return bool(self.launches) and not self._is_test

    def _checks(self) -> bool:
        """Whether the function looks at results, and so is a test whatever its name."""
        return any(_CHECKING.fullmatch(node.token or "") for node in self._nodes) or any(
            _CHECKING_WORDS.intersection(said := words(callee(call))) and said[0] != "is"
            for call in self._calls
        )

    def _is_launch(self, call: Node) -> bool:
        name = callee(call)
        if _REFERENCE_WORDS.intersection(words(name)):
            return False
        if _chevrons(call) or name in _RUNTIME or name.startswith("cudaLaunchKernelEx"):
            return True
        if self._is_test or _NOT_LAUNCHING.fullmatch(name):  # what a test passes to a helper is its input
            return False
        return name in self._helpers or "launch" in words(name) or any(map(_is_stream, arguments(call)))

    def _configuration(self, call: Node) -> list[tuple[Node, str]]:
        if chevrons := _chevrons(call):
            return list(zip(chevrons, _CONFIGURATION, strict=False))
        given, known = arguments(call), _RUNTIME.get(callee(call), self._helpers.get(callee(call)))
        if known is not None:
            return [(given[i], role) for i, role in known.items() if i < len(given)]
        return [(node, STREAM) for node in given if _is_stream(node)]

    def _configuration_objects(self) -> Iterator[tuple[Node, str]]:
        """The fields of a `cudaLaunchConfig_t`, and a project's own lists in the order of `<<<...>>>`."""
        for node in self._nodes:
            if node.kind in ("assignment_expression", "initializer_pair"):
                target = node.children[0].tokens()
                if "." in target and target[-1] in _FIELDS and (target[-1] != "stream" or self._has_config()):
                    yield node.children[-1], _FIELDS[target[-1]]
            elif node.kind in ("argument_list", "initializer_list"):
                for i in range(len(node.children) - 3):
                    run = node.children[i : i + 4]
                    if self._is_dim3(run[0]) and self._is_dim3(run[1]) and _is_stream(run[3]):
                        yield from zip(run, _CONFIGURATION, strict=True)

    def _has_config(self) -> bool:
        return any(node.token == "cudaLaunchConfig_t" for node in self._nodes)

    def _is_shape(self, node: Node) -> bool:
        return node.kind == "call_expression" and (node.start in self._shapes or callee(node) == "dim3")

    def _is_dim3(self, node: Node) -> bool:
        if node.token in self._signature:
            return "dim3" in self._signature[node.token][1].tokens()
        return self._is_shape(node) or any(map(self._is_dim3, self._values(node)))

    def _values(self, name: Node) -> list[Node]:
        """What is assigned to a variable above this use, back to its declaration."""
        found: list[Node] = []
        if name.kind != "identifier":
            return found
        for node in reversed(self._nodes):
            if node.end > name.start or not node.children or node.children[0].token != name.token:
                continue
            if node.kind == "assignment_expression":
                found.append(node.children[-1])
            elif node.kind == "init_declarator" or self._is_shape(node):
                scope = node.enclosing("compound_statement") or node
                if scope in name.path_to_root():
                    return [*found, node if self._is_shape(node) else node.children[-1]]
        return found

    def _mark(self, value: Node, role: str) -> None:
        """Marks one part of a launch's configuration."""
        # A caller is free to choose a block size, and a wrong stream there is the same mistake as here.
        is_passed = value.token in self._signature and not self._values(value)
        if is_passed and (role in (GRID, SHARED) or self._is_dim3(value)):
            self.parameters[self._signature[value.token or ""][0]] = role
        if role == STREAM:
            self.roles[value].add("stream")
            return
        self._follow(value, role)
        if role == SHARED:
            self.roles[value].add("shared-size")
            return
        shapes = [node for node in (value, *self._values(value)) if self._is_shape(node)]
        for shape in filter(self.roles.__contains__, shapes):
            self.roles[shape].update(["grid-shape"] * (role == GRID))
            for axis in arguments(shape)[: 3 if role == GRID else 1]:
                self.roles[axis].add(f"{role}-size")
        if not shapes and not self._is_dim3(value) and self._is_number(value):
            self.roles[value].add(f"{role}-size")

    def _is_number(self, value: Node) -> bool:
        """False for what may be a `dim3`, such as the result of a project's `get_grid_shape()`."""
        if value.kind == "call_expression":
            return bool({"div", "cdiv", "ceil", "ceildiv", "min", "max"}.intersection(words(callee(value))))
        declarations = (node.enclosing("declaration") for node in self._values(value))
        types = {word for node in declarations if node for word in (node.child("type") or node).tokens()}
        return "dim3" not in types and ("auto" not in types or all(map(self._is_number, self._values(value))))

    def _follow(self, value: Node, role: str) -> None:
        """Marks an expression, and the definitions of its variables."""
        if (value, role) in self._followed:
            return
        self._followed.add((value, role))
        self._configured.update(value.walk())
        for node in _computed(value):
            self.roles[node].update([role] * (role != BLOCK))
            values = self._values(node)
            if values and not (self._is_test and self._has_other_uses(node)):
                for earlier in values:
                    self._follow(earlier, role)

    def _has_other_uses(self, name: Node) -> bool:
        """Whether a variable is read outside launch configurations, so that it may size the test too."""
        return any(
            node.token == name.token and node not in self._configured and not self._is_defined(node)
            for node in self._nodes
        )

    def _is_defined(self, name: Node) -> bool:
        return name.role == "declarator" or (name.role == "function" and name.start in self._shapes)

    def _mark_calls(self) -> None:
        """Marks the launches themselves, and the calls that prepare memory or a kernel for them."""
        for call in self._calls:
            name = callee(call)
            if call in self.launches:
                if _chevrons(call) or "launch" in words(name):
                    self._mark_statement(call, "launch")
            elif call.start < self.launches[-1].start and (
                _MEMORY.fullmatch(name) or _ATTRIBUTE.fullmatch(name)
            ):
                self._mark_statement(call, "preparation")
                if name.startswith("cudaM") and len(given := arguments(call)) > 1:
                    size = given[min(len(given) - 1, 2 if "Memset" in name else 1)]
                    for node in _computed(size):
                        self.roles[node].add("preparation")
                    for stream in filter(_is_stream, given[2:]):
                        self.roles[stream].add("stream")

    def _mark_statement(self, call: Node, role: str) -> None:
        """Marks a call, and its statement if that does nothing else but check the result."""
        self.roles[call].add(role)
        outer = call.parent
        if outer and outer.kind == "argument_list" and outer.parent and len(outer.children) == 1:
            outer = outer.parent.parent
        if outer and outer.kind == "expression_statement":
            self.roles[outer].add(role)
        elif outer and outer.kind == "init_declarator" and outer.parent:
            self.roles[outer.parent].add(role)


def _computed(value: Node) -> Iterator[Node]:
    """The nodes of an expression, without those of lambdas and template arguments."""
    if value.kind not in ("lambda_expression", "template_argument_list"):
        yield value
        for child in value.children:
            yield from _computed(child)


def _declared_name(parameter: Node) -> str:
    return ((parameter.child("declarator") or parameter).tokens() or [""])[-1]
