"""Splits a CUDA file into host code and device code, and finds which functions a kernel uses."""

import functools
import re
from collections.abc import Iterator

from mutkern.mutate.cuda import CudaSource, declared_name, outside_macro_blocks, signature_words
from mutkern.mutate.rewrite import splice
from mutkern.mutate.tree import Node, line_at
from mutkern.ptx.extract import reachable

_SCOPES = (
    "translation_unit",
    "namespace_definition",
    "linkage_specification",
    "declaration_list",
    "preproc_",
)
_DEVICE_WORDS = {"__global__", "__device__", "__constant__", "constexpr"}
_DEVICE_MACRO = re.compile(r"^[A-Z_]*(DEVICE|INLINE|GLOBAL)[A-Z_]*$")
_DEVICE_BUILTIN = re.compile(r"threadIdx|blockIdx|__sync(threads|warp)|__shfl_\w+")
_HOST_NAMES = re.compile(r"\b(torch|at|c10|py|pybind11|tvm|ffi|thrust|std::(vector|string|tuple|map))\b")
_HOST_HEADERS = re.compile(
    r"torch/|ATen/|c10/|pybind11/|tvm/|dlpack/|thrust/|Python\.h|cublas|cudnn|device_launch|cuda_runtime_api"
    r"|<(?!cooperative_groups|c(math|float|stdint|limits|stddef|stdio|assert)>)\w+>|<(stdlib|string)\.h>"
)


@functools.lru_cache(maxsize=8)
def _parse(text: str) -> CudaSource:
    return CudaSource(text, hide_macros=True)


def has_host_code(text: str) -> bool:
    return "<<<" in text


def device_bodies(source: CudaSource) -> list[Node]:
    """The bodies of the functions that the host never runs."""
    return [
        body
        for node in source.root.walk()
        if node.kind == "function_definition" and (body := node.child("body"))
        if (words := signature_words(node)) & {"__global__", "__device__"}
        and not words & {"__host__", "constexpr"}
        and not any(child.role == "type" and "auto" in child.tokens() for child in node.children)
    ]


@functools.lru_cache(maxsize=4)
def editable_bodies(source: CudaSource) -> set[Node] | None:
    """The host code of an extension is built once, so only these bodies may change. None is no limit."""
    return set(device_bodies(source)) if has_host_code(source.text) else None


def _has_device_macro(function: Node) -> bool:
    """Guesses whether a macro of another file makes it a device function. The build knows for sure."""
    words, body = signature_words(function), (function.child("body") or function).tokens()
    if any(map(_DEVICE_MACRO.search, words)):
        return True
    is_device_code = any(map(_DEVICE_BUILTIN.fullmatch, body)) and "__device__" not in body  # not a lambda's
    return is_device_code and any(word.isupper() for word in words)


def is_host_function(node: Node) -> bool:
    """Whether a node defines a function that only the host runs."""
    if node.kind != "function_definition":
        return False
    function = outside_macro_blocks(node).enclosing("function_definition") or node
    return not signature_words(function) & _DEVICE_WORDS and not _has_device_macro(function)


@functools.lru_cache(maxsize=4)
def host_functions(source: CudaSource) -> set[Node]:
    return set(filter(is_host_function, source.root.walk()))


@functools.lru_cache(maxsize=4)
def _marked_elsewhere(source: CudaSource) -> set[Node]:
    """The functions that only device code calls, and whose `__device__` must be in another file's macro."""
    bodies, mentions = set(device_bodies(source)), dict[str, set[str]]()
    unmarked = list[Node]()
    for function in (node for node in source.root.walk() if node.kind == "function_definition"):
        body = function.child("body") or function
        if any(outer in bodies or outer in unmarked for outer in function.path_to_root()):
            continue  # its words are among those of the function around it
        if body not in bodies and not signature_words(function) & {"__host__", "constexpr", "__device__"}:
            unmarked += [function] * _has_device_macro(function)
        caller = "" if body in bodies else declared_name(function) if function in unmarked else "host code"
        mentions.setdefault(caller, set()).update(body.tokens())
    used = reachable({""}, mentions) - mentions.get("host code", set())
    return {function for function in unmarked if declared_name(function) in used}


def may_edit(source: CudaSource, node: Node, is_built: bool) -> bool:
    """Whether rules for device code may edit a node.

    A file that its project builds may have host functions, such as a reference, without any `<<<`.
    """
    if (bodies := editable_bodies(source)) is not None:
        is_marked = is_built and not _marked_elsewhere(source).isdisjoint(node.path_to_root())
        return is_marked or not bodies.isdisjoint(node.path_to_root())
    return not is_built or node.enclosing("function_definition") not in host_functions(source)


def host_part(text: str) -> str:
    """The file with its device functions emptied. It is the same for all mutants, so it is built once."""
    bodies = device_bodies(_parse(text))
    outermost = [
        body for body in bodies if not any(outer in bodies for outer in list(body.path_to_root())[1:])
    ]
    return splice(text, [(body.start, body.end, "{}") for body in outermost])


def device_part(text: str) -> str:
    """The file without the host code that NVRTC cannot compile. Line numbers stay the same."""
    spans = [(node.start, node.end) for node in _host_only(_parse(text).root, text)]
    return splice(text, [(start, end, "\n" * text.count("\n", start, end)) for start, end in spans])


def _host_only(scope: Node, text: str) -> Iterator[Node]:
    for node in scope.children:
        code, inner = text[node.start : node.end], node
        if node.kind == "template_declaration":
            inner = node.children[-1]
        if node.kind == "preproc_include":
            is_host = bool(_HOST_HEADERS.search(code))
        elif node.kind in ("preproc_def", "preproc_function_def"):
            is_host = False
        elif node.kind.startswith(_SCOPES):
            yield from _host_only(node, text)
            continue
        elif inner.kind == "function_definition":
            is_host = not signature_words(inner) & _DEVICE_WORDS and _has_no_macro(inner, text)
        elif node.kind == "expression_statement":  # a macro that exports a function
            is_host = bool(re.match(r"\s*(TVM_FFI|TORCH_|PYBIND11)", code))
        else:
            is_host = node.role != "name" and "__device__" not in code and bool(_HOST_NAMES.search(code))
        if is_host:
            yield node


def _has_no_macro(function: Node, text: str) -> bool:
    """Whether a function's signature is free of macros that expand to `__device__` or `__global__`."""
    macros = re.findall(r"#\s*define\s+(\w+)\s+[^\n]*__(?:device|global)__", text)
    return not signature_words(function) & set(macros)


@functools.lru_cache(maxsize=64)
def functions_used(text: str, kernel: str) -> frozenset[str]:
    """The kernel's name, and every name that it mentions directly or through functions and macros."""
    source, mentions = _parse(text), dict[str, set[str]]()
    for node in source.root.walk():
        if node.kind in ("function_definition", "preproc_def", "preproc_function_def"):
            name = node.child("name")
            words = re.findall(r"\w+", text[node.start : node.end])
            mentions.setdefault((name and name.token) or source.function_of(node), set()).update(words)
    return frozenset(reachable({base_name(kernel), ""}, mentions))  # a method or an operator has no name


def base_name(kernel: str) -> str:
    """Turns `ops::scale<float, 4>` into `scale`."""
    return kernel.partition("<")[0].rpartition("::")[2].strip()


def kernels(text: str) -> dict[str, int]:
    """The line number of each kernel in a file, by name."""
    source = _parse(text)
    return {
        source.function_of(node): line_at(text, node.start)
        for node in source.root.walk()
        if node.kind == "function_definition" and "__global__" in signature_words(node)
    }
