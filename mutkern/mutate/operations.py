"""Finds Hopper's asynchronous operations and their operands, so that one rule serves all their spellings."""

import collections
import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from mutkern.mutate import operation_names as op
from mutkern.mutate.cuda import declared_name
from mutkern.mutate.tree import Node, ParsedFile, compact

_CALLS, _ASSEMBLY = ("call_expression", "Call"), "gnu_asm_expression"
_BRACKETS = ("template_argument_list", "argument_list", "subscript_argument_list")
_BARRIER_OPERATIONS = (op.WAIT, op.ARRIVE, op.EXPECT)
_TAGS = re.compile(r"(.*::)?(sem|scope|space)_\w+")  # the first arguments of cuda::ptx
_KEYWORDS = {
    op.WAIT: ("phase",),
    op.EXPECT: ("bytes", "bytes_per_cta"),
    op.INIT: ("count",),
    op.GROUP_WAIT: ("num_outstanding", "pendings"),
    op.MMA: ("use_acc",),
}
_STAGE = re.compile(r"stage|slot|buf|pipe|ring|^t[io]c$|%", re.IGNORECASE)
_CHANGES = re.compile(r"\+\+|--|[^=!<>]=[^=]|arrive|next|advance")
_WRAPPER_STATEMENTS = 8


class _Wrapper(NamedTuple):
    kind: str
    argument: int | None  # which one becomes the operation's operand
    template_argument: int | None


class Operations:
    """`kinds` holds the calls and `asm` expressions. `facts` holds their statements and their operands."""

    def __init__(self, source: ParsedFile) -> None:
        self._source, self._wrappers = source, dict[str, _Wrapper]()
        self.kinds: dict[Node, str] = {}
        self.facts = collections.defaultdict[Node, set[str]](set)
        for node in source.root.walk():
            if node.kind == _ASSEMBLY:
                self._read_assembly(node)
            elif node.kind in _CALLS:
                self._read_call(node)
                self._read_tensor_descriptor(node)
            elif node.kind in ("binary_expression", "assignment_expression"):
                self._read_matrix_descriptor(node)

    def _read_assembly(self, node: Node) -> None:
        text, strings = self._source.text, (node.child("assembly_code") or node).walk()
        parts = [
            part
            for part in strings
            if part.kind in ("string_content", "escape_sequence", "raw_string_content")
        ]
        places = [at for part in parts for at in range(part.start, part.end)]
        code = re.sub(r"\\.", "  ", "".join(text[at] for at in places))
        if not (kind := op.operation_of_assembly(code)):
            return
        operand = None
        if kind in op.OPERANDS and (found := op.OPERANDS[kind][1].search(code)):
            values = [part.children[-1] for part in node.walk() if part.kind.endswith("put_operand")]
            if not found[1].startswith("%"):  # a number in the text, which has no node in the tree
                start, end = places[found.start(1)], places[found.end(1) - 1] + 1
                operand = Node("number_literal", start, end, found[1], parent=node)
            elif not node.broken and int(found[1][1:]) < len(values):
                operand = values[int(found[1][1:])]
        self._add(node, kind, operand)

    def _read_call(self, call: Node) -> None:
        name, given = call_name(call), _positional(call)
        if wrapper := self._wrappers.get(name.rpartition(".")[2]):
            self._add(call, wrapper.kind, self._passed(call, wrapper))
        elif kind := op.operation_of_call(name) or self._kind_by_arguments(name, given):
            self._add(call, kind, self._operand(call, kind))

    def _passed(self, call: Node, wrapper: _Wrapper) -> Node | None:
        lists = (
            (wrapper.argument, _positional(call)),
            (wrapper.template_argument, _template_arguments(call)),
        )
        passed = (given[index] for index, given in lists if index is not None and index < len(given))
        return next(passed, None if wrapper.kind == op.GROUP_WAIT else self._operand(call, wrapper.kind))

    def _kind_by_arguments(self, name: str, given: list[Node]) -> str:
        """CuTe and `cuda::barrier` use plain names for these, and Gluon's may be imported from `tma`."""
        if name.startswith("async_") and len(given) > 2 and given[1].kind == "List":
            return op.operation_of_call(f"tma.{name}")
        first = compact(self._source, given[:1]).lower()
        if name in ("copy", "cute.copy") and "tma" in first:
            return op.LOAD if ".with(" in first else op.STORE
        return op.INIT if name == "init" and len(given) == 2 and re.match(r"&.*bar", first) else ""

    def _operand(self, call: Node, kind: str) -> Node | None:
        if kind not in op.OPERANDS:
            return None
        name, function = call_name(call), call.children[0]
        if named := _keyword(call, *_KEYWORDS[kind]):
            return named
        given = [node for node in _positional(call) if not _TAGS.fullmatch(compact(self._source, [node]))]
        if kind == op.GROUP_WAIT:  # in C++ the count is a template argument, also in `n32_t<0>{}`
            return next(
                iter(given if call.kind == "Call" else _template_arguments(call, anywhere=True)), None
            )
        if kind == op.MMA:
            is_flag = len(given) == 4 and call.kind != "Call" and "warpgroup" not in name
            return given[3] if is_flag and name.endswith(".wgmma") else None
        if re.search(r"consumer_|producer_|(tma|cluster)\.expect$", name):  # these take no number
            return None
        given = given if function.kind == "field_expression" else given[1:]
        if name.endswith(("arrive_tx", "init_semaphore")):
            given = [node for node in given if node.token != "0"][-1:]
        if kind == op.EXPECT and not given:
            return next(iter(_template_arguments(call)), None)
        is_token = re.search("token|arrive|move|state$", compact(self._source, given[:1]))
        return given[0] if given and not is_token else None

    def _add(self, node: Node, kind: str, operand: Node | None) -> None:
        self.kinds[node] = kind
        if operand is not None:
            self.facts[operand].add(op.OPERANDS[kind][0])
        if statement := _statement(node):
            self.facts[statement].add(kind)
            if node.parent is statement and self._is_repeatable(node, kind, operand):
                self.facts[statement].add("repeatable")
            if kind == op.ARRIVE:
                self.facts[_with_guard(statement)].add("release")
        if node.kind != _ASSEMBLY and kind in (*_BARRIER_OPERATIONS, op.LOAD, op.STORE, op.MMA):
            for index in _indices(node):
                if kind in _BARRIER_OPERATIONS or _STAGE.search(compact(self._source, [index])):
                    self.facts[index].add("stage")
        if kind in (op.LOAD, op.STORE):
            self._read_coordinates(node)
        self._note_wrapper(node, kind, operand)

    def _is_repeatable(self, node: Node, kind: str, phase: Node | None) -> bool:
        if kind in (op.FENCE, op.GRID_WAIT, op.GROUP_WAIT):
            return not _CHANGES.search(
                compact(self._source, _positional(node) if node.kind in _CALLS else [])
            )
        if kind != op.WAIT or phase is None or node.kind == _ASSEMBLY:
            return False
        # A project's own function may take the phase by reference, and flip it.
        is_value = phase.kind in ("binary_expression", "number_literal") or node.kind == "Call"
        is_pure = not _CHANGES.search(compact(self._source, [node]))
        return is_pure and is_value and call_name(node).endswith("wait")

    def _note_wrapper(self, node: Node, kind: str, operand: Node | None) -> None:
        """Takes a short C++ function around one operation for that operation, whatever its name."""
        if (function := node.enclosing("function_definition")) is None:
            return
        name, inside = declared_name(function).lower(), list(function.walk())
        statements = list(filter(self._source.is_statement, inside))
        effects = [n for n in statements if n.kind == "expression_statement" and n.children]
        is_alone = sum(other in self.kinds for other in inside) == 1 and set(effects) <= {
            *node.path_to_root()
        }
        if not name or not is_alone or len(statements) > _WRAPPER_STATEMENTS:
            self._wrappers.pop(name, None)
            return
        # A count that the wrapper computes with is no longer the count of the operation.
        is_plain = operand is not None and all(part.role != "operator" for part in operand.walk())
        said = operand.tokens() if operand and is_plain else []
        template = function.parent.child("parameters") if function.parent else None
        parameters = next((other.children for other in inside if other.kind == "parameter_list"), [])
        lists = (parameters, template.children[1:-1] if template else [])
        self._wrappers[name] = _Wrapper(kind, *(_position(said, given) for given in lists))

    def _read_coordinates(self, call: Node) -> None:
        lists = (node for node in _positional(call) if node.kind in ("List", "initializer_list"))
        if call.kind in _CALLS and (coordinates := next(lists, None)):
            self.facts[coordinates].add("coordinates")
            for coordinate in coordinates.children:
                self.facts[coordinate].add("coordinate")

    def _read_tensor_descriptor(self, call: Node) -> None:
        name, given = call_name(call), _positional(call)
        if name.endswith(("make_tensor_descriptor", "tensordescriptor")):
            shape = _keyword(call, "shape") or next(iter(given[1:]), None)
            if shape is not None and shape.kind in ("List", "Tuple"):
                self.facts[shape].add("extents")
                for extent in shape.children:
                    self.facts[extent].add("extent")
        elif re.fullmatch(r".+\.(load|store|atomic_add)", name) and given and given[0].kind == "List":
            self._add(call, op.LOAD if name.endswith("load") else op.STORE, None)

    def _read_matrix_descriptor(self, node: Node) -> None:
        """The fields of a wgmma descriptor, as CuTe's bit fields or shifted to their places."""
        left, sign, right = node.children[0], node.children[1].token, node.children[-1]
        if sign == "=" and left.kind == "field_expression":
            field = left.children[-1].token or ""
            if field.endswith("_byte_offset_") or field == "layout_type_":
                self.facts[right].add("matrix-swizzle" if field == "layout_type_" else "matrix-stride")
        elif sign == "<<" and right.token in ("16", "32", "62"):
            function = self._source.enclosing_function(node)
            if function and "desc" in compact(self._source, [function]).lower() and "62" in function.tokens():
                is_swizzle = right.token == "62"
                self.facts[node if is_swizzle else left].add(
                    "matrix-swizzle" if is_swizzle else "matrix-stride"
                )


def call_name(call: Node) -> str:
    """Turns `full[stage]->wait(phase)` into `full.wait`."""

    def parts(node: Node) -> Iterator[str]:
        if node.kind not in _BRACKETS and node.role not in ("slice", "args"):
            yield from [node.token] if (node.token or "").isidentifier() and node.token else ()
            for child in node.children:
                yield from parts(child)

    return ".".join(parts(call.children[0])).lower()


def _positional(call: Node) -> list[Node]:
    if call.kind == "Call":
        return [node for node in call.children if node.role == "args" and not node.kind.startswith("Arg")]
    return call.children[-1].children


def _template_arguments(call: Node, anywhere: bool = False) -> list[Node]:
    function = call.children[0]
    lists = [node for node in call.walk() if node.kind == "template_argument_list"]
    own = [node for node in lists if node.end == function.end or (anywhere and node.start > function.end)]
    return own[0].children[1:-1] if own else []


def _position(names: list[str], parameters: list[Node]) -> int | None:
    declared = [(parameter.child("declarator") or parameter).tokens()[-1:] for parameter in parameters]
    return next((declared.index([name]) for name in names if [name] in declared), None)


def _keyword(call: Node, *names: str) -> Node | None:
    found = (node for node in call.children if node.kind == "Arg" and node.children[0].token in names)
    return next((node.children[-1] for node in found), None)


def _statement(node: Node) -> Node | None:
    """The statement that does nothing but this operation."""
    for inner in node.path_to_root():
        outer = inner.parent
        if outer is None or outer.kind in ("expression_statement", "Expr"):
            return outer
        if outer.kind == "init_declarator" and outer.children[0].token == "_":
            return outer.parent
        if outer.kind == "while_statement":
            return None if outer.children[-1].children else outer
        if outer.kind not in (
            "conditional_expression",
            "cast_expression",
            "unary_expression",
            "condition_clause",
        ):
            break
    return None


def _with_guard(statement: Node) -> Node:
    """The `if` that lets one thread run a statement, or else the statement."""
    outer = statement.parent
    if outer and outer.kind in ("compound_statement", "IndentedBlock") and len(outer.children) == 1:
        outer = outer.parent
    is_guard = outer and outer.kind in ("if_statement", "If")
    return (
        outer
        if outer and is_guard and not (outer.child("alternative") or outer.child("orelse"))
        else statement
    )


def _indices(call: Node) -> Iterator[Node]:
    """The element of an array of barriers or buffers in a call: `full[i]`, or Gluon's `full.index(i)`."""
    for node in call.walk():
        if node.kind == "subscript_argument_list":
            yield from node.children[:1]
        elif node.kind == "Call" and call_name(node).endswith(".index"):
            yield from _positional(node)[:1]


operations_of = functools.lru_cache(maxsize=4)(Operations)
