"""Rewrites a CUDA file as plain C++: its host code, and a stub for each kernel that reports a launch.

This works on tokens, because kernels and launches are also found in macros, which a parser does not enter.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from mutkern.mutate.rewrite import Edit, splice

_TOKEN = re.compile(
    r"""(?P<blank>//[^\n]*|/\*.*?\*/|\\\r?\n)|R"(?P<mark>\w*)\(.*?\)(?P=mark)"|"(?:\\.|[^"\\\n])*"|\d[\w.']*"""
    r"""|'(?:\\.|[^'\\\n])+'|(?P<word>[A-Za-z_]\w*)|<\ ?<\ ?<|::|\.\.\.|\n|\S""",
    re.S,
)
_OPENING, _CLOSING = ("(", "[", "{"), (")", "]", "}")
_ATTRIBUTES = re.compile(
    r"__(attribute|launch_bounds|cluster_dims|maxnreg|align|declspec)_*|alignas|decltype"
)
_QUALIFIERS = re.compile(r"const|volatile|struct|class|enum|typename|__restrict_*|__grid_constant__")
_TYPES = re.compile(r"void|bool|char|short|int|long|float|double|signed|unsigned")
_SPACES = {"__global__", "__device__", "__host__"}
_ALIAS = re.compile(r"#\s*define\s+(\w+)[ \t]+((?:[\w \t]|\([^()\n]*\))*)$", re.M)
_DEVICE_HEADERS = re.compile(
    r"cub/|cooperative_groups|mma\.h|curand_kernel|cuda_pipeline|cuda_awbarrier|cuda/(pipeline|barrier|ptx)"
    r"|(ATen|c10|THC)/.*\.cuh|c10/cuda/CUDAMathCompat|(device|math)_functions\.h|sm_\d+_\w+\.h"
)
_GPU_HEADERS = re.compile(r"(ATen|c10)/cuda/|ATen/cudnn/|cu(blas|dnn|fft|solver|sparse|rand)")
_PRECOMPILED_HEADERS = re.compile(r"torch/(extension|torch|all)\.h")
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]', re.M)
_DEVICE_BODY = '{ mutkern::unsupported("a call of a device function from the host"); }'
# What only nvcc knows, and `exit`, with which a check of CUDA's errors would end the worker.
_WORDS = {"__noinline__": "", "__CUDACC__": "MUTKERN_CUDACC"}
_EXIT = re.compile(r"(?<![\w.>:])(?:std::|::)?exit(?=\s*\((?!\s*int\b))")
# The simulator's CUDA tensors are on the CPU.
_SIMULATED = (
    (re.compile(r"\bis_cpu(?=\s*\(\s*\))"), "is_meta"),
    (re.compile(r"\bis_cuda(?=\s*\(\s*\))"), "is_cpu"),
    (re.compile(r"\bkCUDA\b"), "kCPU"),
    (re.compile(r"\b(DeviceType|Backend)::CUDA\b"), r"\1::CPU"),
    (re.compile(r'\b((?:[Dd]evice(?: \w+)?|to)\s*\(\s*)"cuda(:0)?"'), r'\1"cpu"'),
    (re.compile(r"\.\s*cuda\s*\(\s*\)"), ".cpu()"),
)


@dataclass(frozen=True)
class _Token:
    text: str
    start: int
    end: int
    is_word: bool
    directive: int  # the number of the preprocessor line that holds it, or 0


@dataclass(frozen=True)
class _Function:
    """The definition of a kernel or a device function, as indices of tokens."""

    first: int
    parameters: int  # the opening parenthesis
    body: int
    last: int
    is_kernel: bool
    runs_on_host: bool


def as_cpp(text: str, is_simulated: bool, other_files: str = "") -> str:
    """The C++ for a file, whose functions `other_files` may use. Line numbers stay the same."""
    tokens = _tokens(text)
    functions = list(_functions(tokens, _aliases(text)))
    inside = {i for f in functions if not f.runs_on_host for i in range(f.body, f.last + 1)}
    own = {function.parameters - 1 for function in functions}
    outside = [token for i, token in enumerate(tokens) if i not in inside and i not in own]
    used = {token.text for token in outside} | set(re.findall(r"\w+", other_files))
    edits = list(_launches(outside, text))
    for function in functions:
        name, body, last = tokens[function.parameters - 1], tokens[function.body], tokens[function.last]
        is_operator = any(token.text == "operator" for token in tokens[function.first : function.parameters])
        if function.is_kernel:
            edits += _stub(tokens, function, text)
        elif function.runs_on_host and (name.text in used or is_operator):
            continue
        elif name.text in used and not is_operator:  # host code may pass it to a template
            edits.append(_replaced(text, body, last, _DEVICE_BODY))
        else:  # its signature may have types that only device code knows
            edits.append(_replaced(text, tokens[function.first], last, ""))
    text = _TOKEN.sub(lambda match: _WORDS.get(match[0], match[0]), splice(text, edits))
    return for_host(text, is_simulated)


def for_host(text: str, is_simulated: bool) -> str:
    """Adapts C++ to mutkern's headers and to the device."""

    def include(match: re.Match[str]) -> str:
        absent = (_DEVICE_HEADERS, _PRECOMPILED_HEADERS, *([_GPU_HEADERS] if is_simulated else []))
        return "" if any(pattern.match(match[1]) for pattern in absent) else match[0]

    text = _EXIT.sub("mutkern::exit", _INCLUDE.sub(include, text))
    for pattern, replacement in _SIMULATED if is_simulated else ():
        text = pattern.sub(replacement, text)
    return text


def _tokens(text: str) -> list[_Token]:
    tokens, directive, count = list[_Token](), 0, 0
    for match in _TOKEN.finditer(text):
        if match[0] == "\n":
            directive = 0
        elif not match["blank"]:
            if match[0] == "#" and not directive:
                directive = count = count + 1
            tokens.append(_Token(match[0], match.start(), match.end(), bool(match["word"]), directive))
    return tokens


def _aliases(text: str) -> dict[str, set[str]]:
    """The execution spaces that each word gives a function: `__device__` itself, or a macro for it."""
    spaces = {word: {word} for word in _SPACES}
    for name, body in _ALIAS.findall(text):
        if found := {space for word in re.findall(r"\w+", body) for space in spaces.get(word, ())}:
            spaces[name] = spaces.get(name, set()) | found
    return spaces


def _following(tokens: list[_Token], start: int) -> Iterator[tuple[int, int]]:
    """The index and bracket depth of each token from `start` on. A macro's text ends with its line."""
    depth, directive = 0, tokens[start].directive
    for i in range(start, len(tokens)):
        if tokens[i].directive == directive:
            depth -= tokens[i].text in _CLOSING
            yield i, depth
            depth += tokens[i].text in _OPENING
        elif directive:
            return


def _closing(tokens: list[_Token], opening: int) -> int | None:
    return next((i for i, depth in _following(tokens, opening) if i > opening and depth <= 0), None)


def _functions(tokens: list[_Token], aliases: dict[str, set[str]]) -> Iterator[_Function]:
    done = -1
    for i, token in enumerate(tokens):
        if i <= done or not aliases.get(token.text, set()) - {"__host__"}:
            continue
        first = _start_of_declaration(tokens, i)
        if (found := _signature(tokens, i)) is None or (last := _closing(tokens, found[1])) is None:
            continue
        words = {token.text for token in tokens[first : found[0]]}
        spaces = {space for word in words for space in aliases.get(word, ())}
        is_lambda = tokens[i - 1].text == "]" and tokens[i - 2].text != "]"
        if not is_lambda:
            runs_on_host = "__host__" in spaces or "constexpr" in words
            yield _Function(first, *found, last, "__global__" in spaces, runs_on_host)
            done = last


def _start_of_declaration(tokens: list[_Token], i: int) -> int:
    directive = tokens[i].directive
    while i and tokens[i - 1].directive == directive and tokens[i - 1].text not in (";", "{", "}", ":"):
        if directive and tokens[i - 1].text == "define":
            has_parameters = tokens[i + 1].text == "(" and tokens[i + 1].start == tokens[i].end
            return ((has_parameters and _closing(tokens, i + 1)) or i) + 1
        i -= 1
    # A macro that is called without a semicolon is no part of the declaration.
    while tokens[i].text.isupper() and tokens[i + 1].text == "(" and (end := _closing(tokens, i + 1)):
        i = end + 1
    return i


def _signature(tokens: list[_Token], start: int) -> tuple[int, int] | None:
    """Where a function's parameters and its body begin. None for a variable or a mere declaration."""
    parameters, has_initialisers, is_operator = None, False, False
    for i, depth in _following(tokens, start):
        text, before = tokens[i].text, tokens[i - 1].text
        is_operator |= text == "operator"
        if depth < 0 or (not depth and (text == ";" or (text == "=" and not is_operator))):
            return None
        if depth:
            continue
        if text == "(" and not (_ATTRIBUTES.fullmatch(before) or has_initialisers or before == "noexcept"):
            parameters = i
        has_initialisers |= text == ":"
        if text == "{" and not (has_initialisers and before not in _CLOSING):
            return None if parameters is None else (parameters, i)
    return None


def _replaced(text: str, first: _Token, last: _Token, new: str) -> Edit:
    line_break = "\\\n" if first.directive else "\n"
    return first.start, last.end, new + line_break * text.count("\n", first.start, last.end)


def _stub(tokens: list[_Token], kernel: _Function, text: str) -> Iterator[Edit]:
    """Like nvcc's stub, it lets the compiler convert arguments, choose overloads and deduce templates."""
    names = []
    for position, parameter in enumerate(_parameters(tokens, kernel.parameters)):
        if (name := _name_of(parameter)) is None:
            yield parameter[-1].end, parameter[-1].end, f" {(name := f'mutkern_{position}')}"
        names.append(name + "..." * any(token.text == "..." for token in parameter))
    body = f"{{ mutkern::keep({', '.join(['mutkern::here()', *names])}); }}"
    yield _replaced(text, tokens[kernel.body], tokens[kernel.last], body)


def _parameters(tokens: list[_Token], opening: int) -> list[list[_Token]]:
    """The tokens of each parameter, without its default value."""
    parameters, angles, in_default = [list[_Token]()], 0, False
    for i, depth in _following(tokens, opening + 1):
        text = tokens[i].text
        if depth < 0:
            break
        if not depth and not angles and text == ",":
            parameters.append([])
            in_default = False
            continue
        angles += (text == "<") - (text == ">") if not depth and not in_default else 0
        in_default |= text == "="
        if not in_default:
            parameters[-1].append(tokens[i])
    return [found for found in parameters if [token.text for token in found] not in ([], ["void"])]


def _name_of(parameter: list[_Token]) -> str | None:
    tokens = [token for token in parameter if not _QUALIFIERS.fullmatch(token.text)]
    texts = [token.text for token in tokens]
    if (pointer := next((i for i in range(len(texts)) if texts[i : i + 2] == ["(", "*"]), None)) is not None:
        tokens = tokens[: texts.index(")", pointer)]
    while tokens and tokens[-1].text == "]":
        tokens = tokens[: max(i for i, token in enumerate(tokens) if token.text == "[")]
    is_named = len(tokens) > 1 and tokens[-1].is_word and tokens[-2].text != "::"
    return tokens[-1].text if is_named and not _TYPES.fullmatch(tokens[-1].text) else None


def _launches(tokens: list[_Token], text: str) -> Iterator[Edit]:
    """Turns `kernel<<<grid, block>>>(x)` into `kernel(x), mutkern::launch(grid, block)`."""
    for start, token in enumerate(tokens):
        if token.text.replace(" ", "") != "<<<" or tokens[start - 1].text == "operator":
            continue
        outermost = (i for i, depth in _following(tokens, start) if not depth)
        end = next((i for i in outermost if [t.text for t in tokens[i : i + 4]] == [*">>>("]), None)
        if end is not None and (last := _closing(tokens, end + 3)) is not None:
            yield token.start, tokens[end + 2].end, ""
            yield (
                tokens[last].end,
                tokens[last].end,
                f", mutkern::launch({text[token.end : tokens[end].start]})",
            )
