"""Hides the macros and attributes that tree-sitter cannot parse, since it does not run the preprocessor."""

import re
from dataclasses import dataclass

_ARGUMENTS = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
_MACRO = r"\b_*[A-Z][A-Z0-9_]{2,}\b"
_TYPE_WORD = r"[\w:]++(?:\s*<[^;{}()]{0,200}>(?:::\w+)*)?[\s*&]++"
_FUNCTION_NAME = r"(?:operator\W{1,3}|[\w:~]++(?:<[^;{}()]{0,200}>)?)\s*\("
_NOT_CODE = re.compile(r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""", re.DOTALL)
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(\w*)((?:\\\n|[^\n])*)", re.MULTILINE)
_DEFINITION = re.compile(rf"\s*(\w+)(?:{_ARGUMENTS})?(.*)", re.DOTALL)
_QUALIFIER = re.compile(rf"__\w+__(?:\s*{_ARGUMENTS})?|\b(?:inline|static|constexpr)\b|[\s\\]")
_SPACES = ("__global__", "__device__", "__host__")
_CONDITIONALS = ("if", "ifdef", "ifndef", "elif", "else", "endif")
_IN_SIGNATURE = (
    rf"{_MACRO}(?:\s*{_ARGUMENTS})?(?=\s+(?:{_TYPE_WORD}){{1,8}}{_FUNCTION_NAME})",  # before the return type
    rf"{_MACRO}\s*{_ARGUMENTS}(?=\s+{_FUNCTION_NAME})",  # between the return type and the name
    r"\b[A-Z0-9_]+_(?:DEVICE|INLINE)\b(?=\s+[\w~])",  # before a constructor, which has no return type
)
_ELSEWHERE = re.compile(
    rf"\b(?:__(?:builtin_)?align__|__launch_bounds__|__maxnreg__|__cluster_dims__|_Pragma)\s*{_ARGUMENTS}"
    rf"|{_MACRO}(?=\s+(?:for|while|if)\b)"  # such as a macro for `#pragma unroll`
    r"|\b[A-Z_]*RESTRICT\w*(?=\s+\w)"
    r"|\btypename(?=\s+\w+\s*(?:::|<))"
    r"|(?<=\.)template\b"
    r"|(?<=\] )__device__(?=\s*\()"  # on a lambda
)


@dataclass(frozen=True)
class Macro:
    """A macro in a function's signature."""

    start: int
    end: int
    words: tuple[str, ...]  # its name, and the execution spaces that it stands for


def without_macros(text: str) -> tuple[list[str], list[Macro]]:
    """Returns texts to parse in place of `text`, with and without its `#if` lines, and the macros hidden.

    What is hidden becomes spaces, so every position stays the same.
    """
    code = blank(text, [match.span() for match in _NOT_CODE.finditer(text)])
    directives = list(_DIRECTIVE.finditer(code))
    code = blank(code, [match.span() for match in directives])
    definitions = (_DEFINITION.match(match[2]) for match in directives if match[1] == "define")
    bodies: dict[str, str] = {}
    for definition in filter(None, definitions):  # each branch of an `#if` may have one
        bodies[definition[1]] = f"{bodies.get(definition[1], '')} {definition[2]}"
    qualifiers = [name for name, body in bodies.items() if body.strip() and not _QUALIFIER.sub("", body)]
    in_signature = "|".join((*_IN_SIGNATURE, *(rf"\b{name}\b(?:{_ARGUMENTS})?" for name in qualifiers)))
    macros = [
        Macro(*match.span(), _words(re.split(r"\W", match[0])[0], bodies))
        for match in re.finditer(in_signature, code)
    ]
    spans = [(macro.start, macro.end) for macro in macros] + [m.span() for m in _ELSEWHERE.finditer(code)]
    plain = blank(text, spans + [match.span() for match in directives if match[1] == "pragma"])
    return [plain, blank(plain, [match.span() for match in directives if match[1] in _CONDITIONALS])], macros


def _words(name: str, bodies: dict[str, str]) -> tuple[str, ...]:
    """A macro that another file defines is judged by its name, as `CUTLASS_DEVICE` is."""
    said = f"{name} {bodies.get(name, '')}".upper().replace("KERNEL", "GLOBAL")
    words = re.findall("[A-Z]+", bodies[name].upper() if "__" in bodies.get(name, "") else said)
    return (name, *(space for space in _SPACES if space.strip("_").upper() in words))


def blank(text: str, spans: list[tuple[int, int]]) -> str:
    characters = list(text)
    for start, end in spans:
        characters[start:end] = re.sub(r"[^\n]", " ", text[start:end])
    return "".join(characters)
