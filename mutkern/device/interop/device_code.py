"""Makes a file that was written for nvcc, with its host code, into a unit that NVRTC can compile."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from mutkern.compile import nvrtc, prelude
from mutkern.compile.kernel import CompileError
from mutkern.mutate.cuda_parts import device_part
from mutkern.mutate.rewrite import splice
from mutkern.ptx.extract import reachable

_TOKEN = re.compile(
    r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])+'|^[ \t]*\#(?:\\\r?\n|/\*.*?\*/|[^\n])*"""
    r"|\d[\w.']*|\w+|::|\S",
    re.S | re.M,
)
_WORD = re.compile(r"[A-Za-z_]\w*")
_DEFINE = re.compile(r"#\s*define\s+(\w+)((?:\\\r?\n|[^\n])*)")
_INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.M)
_NOT_NAMES = re.compile(
    r"__(attribute|launch_bounds|align|declspec)_*|alignas|decltype|noexcept|const|final|public|struct|enum"
    r"|union|class|void|int|char|float|double|bool|unsigned|long|short"
)
_HOST_LIBRARIES = re.compile(
    r"cu(blas|dnn|fft|solver|sparse|rand\.h|da_profiler)|nccl|nv(tx|ml|Tools)|thrust/"
)
_FOR_KERNELS = {"__device__", "__global__", "__constant__", "constexpr"}
_HOST_NAMESPACES = ("torch", "at", "c10", "thrust")
_DEFAULT_DEVICE = "--device-as-default-execution-space"  # nvcc lets a kernel call constexpr functions
# Errors about what nvcc finds in torch's headers, the toolkit or the host's C++ library.
_ONLY_WITH_NVCC = re.compile(
    r'"(at|c10|torch|thrust|(C10|AT|TORCH|CUDA|CUDART)_\w+|gpuAtomic\w*|(cu|cuda)[A-Z]\w*|curand\w*|\w+Accessor\w*)"'
    r'|name followed by "::"|namespace "\S+" has no member|(cannot|could not) open source'
    r"|instance of overloaded function \S+ is intended"
)


@functools.lru_cache(maxsize=256)
def device_unit(unit: nvrtc.Unit) -> nvrtc.Unit:
    """Removes the host's functions and headers. If that is not enough, it keeps only what the kernel names.

    The second way cannot follow names that a macro pastes together, so it is not the first.
    """
    options = (*unit.options, *([] if _DEFAULT_DEVICE in unit.options else [_DEFAULT_DEVICE]))
    unit = replace(unit, options=options)
    if unit.variables:  # a kernel gets their addresses, and constant memory has none that could be passed
        unit = replace(
            unit, source=re.sub(r"(__device__ +)?__constant__( +__device__)?", "__device__", unit.source)
        )
    headers = tuple((name, device_part(text)) for name, text in unit.headers)
    first = _as_for_nvcc(replace(unit, source=device_part(unit.source), headers=headers))
    try:
        nvrtc.compile_unit(first)
    except CompileError:
        return _as_for_nvcc(_only_needed(unit))
    return first


def lacks_support(unit: nvrtc.Unit, error: str) -> bool:
    """Whether NVRTC's error may come from something that only a build with nvcc has."""
    place, files = re.match(r"(.*?)\((\d+)\)", error), {unit.file: unit.source, **dict(unit.headers)}
    if place is None or place[1] not in files or int(place[2]) > files[place[1]].count("\n") + 1:
        return True  # it is in one of NVIDIA's headers, or where mutkern names the kernel
    # The declaration of an undefined name may have been removed with the host's code.
    name = re.search(r'identifier "(\w+)" is undefined', error)
    declared = (
        _declared(tokens)
        for text in files.values()
        for _, _, tokens in _declarations(text)
        if not _is_function(tokens)
    )
    return bool(_ONLY_WITH_NVCC.search(error) or (name and any(name[1] in names for names in declared)))


def device_variables(text: str, spaces: tuple[str, ...] = ("__device__", "__constant__")) -> set[str]:
    """The names of the variables that a file declares in these spaces, unless they are constants."""
    names = set[str]()
    for _, _, tokens in _declarations(text) if any(space in text for space in spaces) else ():
        plain = re.sub(r"(__align__|alignas) \( \w+ \)", "", " ".join(tokens)).split()
        is_constant = "constexpr" in plain or ("const" in plain and "*" not in plain)
        if set(spaces) & set(_outermost(plain)) and not is_constant and not _is_function(plain):
            names |= _declared(plain)
    return names


def _as_for_nvcc(unit: nvrtc.Unit) -> nvrtc.Unit:
    return replace(unit, source=prelude.standard_library(unit.source) + unit.source)


def _only_needed(unit: nvrtc.Unit) -> nvrtc.Unit:
    texts = {"": unit.source, **dict(unit.headers)}
    declarations = {file: list(_declarations(text)) for file, text in texts.items()}
    macros: dict[str, set[str]] = defaultdict(set)
    for name, body in _DEFINE.findall("\n".join(texts.values())):
        macros[name].update(_WORD.findall(body))
    mentions = defaultdict(set, {name: set(words) for name, words in macros.items()})
    names = {}
    for file, found in declarations.items():
        for start, _, tokens in found:
            declared = _declared(tokens)
            # Nothing names an operator, a using-directive, or what a macro defines.
            is_nameless = "operator" in declared or declared <= macros.keys()
            is_for_kernels = bool(_FOR_KERNELS & reachable(set(tokens), macros))
            if is_nameless and (
                is_for_kernels or (tokens[0] == "using" and tokens[2] not in _HOST_NAMESPACES)
            ):
                declared = {""}
            elif _is_function(tokens) and tokens[0] != "typedef" and not is_for_kernels:
                declared = set()
            names[file, start] = declared = declared - macros.keys() - {"operator"}
            for name in declared:
                mentions[name].update(tokens)
    needed = reachable({"", *_WORD.findall(unit.name)}, mentions)
    for file, text in texts.items():
        unused = [(start, end) for start, end, _ in declarations[file] if not names[file, start] & needed]
        texts[file] = splice(text, [(start, end, _directives(text[start:end])) for start, end in unused])
    # A header that cannot be found is one of the host's. If the kernel needs it, a name will be undefined.
    included = _INCLUDE.findall("\n".join(texts.values()))
    absent = {name: "" for name in included if name not in texts and not _is_for_kernels(name)}
    return replace(unit, source=texts.pop(""), headers=tuple((texts | absent).items()))


def _is_for_kernels(header: str) -> bool:
    return nvrtc.has_header(header) and not _HOST_LIBRARIES.match(header)


def _directives(text: str) -> str:
    """Blanks all but the preprocessor's lines."""
    return _TOKEN.sub(lambda m: m[0] if m[0].lstrip().startswith("#") else "\n" * m[0].count("\n"), text)


def _declarations(text: str) -> Iterator[tuple[int, int, list[str]]]:
    """The span and tokens of each declaration in the file's scope or a namespace.

    This counts brackets, because a parser stumbles over the macros in a library's declarations.
    """
    matches = [m for m in _TOKEN.finditer(text) if not m[0].lstrip().startswith(("#", "//", "/*"))]
    tokens, start, depth = list[str](), 0, 0
    for match in matches:
        token, start = match[0], start if tokens else match.start()
        opens_scope = token == "{" and not depth and ("namespace" in tokens or tokens == ["extern", '"C"'])
        if opens_scope or (token == "}" and not depth):
            tokens = []
            continue
        tokens.append(token)
        depth += (token in "({[") - (token in ")}]")
        if not depth and (token == ";" or (token == "}" and _is_function(tokens))):
            yield start, match.end(), tokens
            tokens = []


def _outermost(tokens: list[str]) -> list[str]:
    """The tokens outside all brackets, with the opening ones. A template's parameters are left out."""
    outer, depth, angles = list[str](), 0, 0
    for token in tokens:
        if not depth and (
            angles or (token == "<" and outer and outer[-1] != "operator" and "=" not in outer)
        ):
            angles += (token == "<") - (token == ">")
        elif not depth:
            outer.append(token)
        depth += (token in "({[") - (token in ")}]")
    return outer


def _is_function(tokens: list[str]) -> bool:
    outer = _outermost(tokens)
    head = next((word for word in outer if word not in ("template", "static", "typedef", "const")), "")
    is_type = head in ("struct", "class", "union", "enum") and outer[-2] != "("
    return "(" in outer and not is_type and ("=" not in outer or "operator" in outer)


def _declared(tokens: list[str]) -> set[str]:
    """The names that a declaration may introduce."""
    outer = _outermost(tokens)
    if "operator" in outer:
        return {"operator"}
    if outer[:2] == ["using", "namespace"]:
        return set()
    outer = outer[: outer.index("=") + 1] if "=" in outer and "," not in outer else outer
    names = {word for word, after in pairwise(outer) if after in "(=;[,{:"}
    if "enum" in outer:
        names |= {word for before, word in pairwise(tokens) if before in "{,"}
    elif outer[0] == "typedef" and "*" in tokens and outer[-2] == "(":  # a pointer to a function
        names = {tokens[tokens.index("(") + 2]}
    return {name for name in names if _WORD.fullmatch(name) and not _NOT_NAMES.fullmatch(name)}
