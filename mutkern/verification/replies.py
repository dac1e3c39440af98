"""Finds the candidate in a model's reply."""

import ast
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

Reply = str | Sequence[Mapping[str, Any]] | Mapping[str, Any]

_REASONING = r"(?:think|thinking|reasoning)"
# A chat template may have put the opening tag into the prompt.
_END_OF_REASONING = re.compile(rf"</{_REASONING}>|\[/THINK\]|<\|channel\|>final<\|message\|>")
_START_OF_REASONING = re.compile(rf"<{_REASONING}>|\[THINK\]")
_TAG = re.compile(r"^[ \t]*</?(?:answer|code|solution)>|</(?:answer|code|solution)>[ \t]*$", re.MULTILINE)
_OPENING = re.compile(r"(?P<before>[^`]*?)(?P<fence>`{3,}|~{3,})[ \t]*(?P<language>[\w+]*)[^`]*")
_PYTHON = ("", "python", "python3", "py", "triton")
_IMPORT = re.compile(r"^(import|from) ", re.MULTILINE)


def code_in(reply: Reply, definition: re.Pattern[str]) -> str | None:
    """The last code outside the reasoning that has the `definition`."""
    answer = _END_OF_REASONING.split(_text_of(reply).replace("\r\n", "\n"))[-1]
    answer = _TAG.sub("", _START_OF_REASONING.split(answer)[0])
    blocks, bare = _fenced(answer), answer.lstrip(" ") + "\n"
    found = [index for index, (_, code) in enumerate(blocks) if definition.search(code)]
    if not found or _is_python(bare):
        return bare if definition.search(bare) else None
    if _IMPORT.search(code := blocks[last := found[-1]][1]):
        return code
    # It goes on from earlier blocks, which have the imports and the kernels.
    return "".join([*(c for language, c in blocks[:last] if language in _PYTHON and _is_python(c)), code])


def _text_of(reply: Reply) -> str:
    if isinstance(reply, str):
        return reply
    messages = [reply] if isinstance(reply, Mapping) else reply
    contents = [
        m["content"] for m in messages if m.get("role", "assistant") == "assistant" and m.get("content")
    ]
    last = contents[-1] if contents else ""
    return last if isinstance(last, str) else "".join(part.get("text") or "" for part in last)


def _fenced(text: str) -> list[tuple[str, str]]:
    """The language and code of each block. Unlike in Markdown, a fence may share a line with other text."""
    blocks, lines = [], iter(text.split("\n"))
    for line in lines:
        if opening := _OPENING.fullmatch(line):
            fence, code = opening["fence"], []
            deepest = 3 + len(opening["before"]) * (not any(map(str.isalpha, opening["before"])))
            for inner in lines:
                rest = inner.rstrip().rstrip(fence[0])
                # One that is indented further is part of a docstring.
                if inner.rstrip().endswith(fence) and (rest.strip() or len(rest) <= deepest):
                    code.append(rest)
                    break
                code.append(inner)
            blocks.append((opening["language"].lower(), textwrap.dedent("\n".join(code)).rstrip() + "\n"))
    return blocks


def _is_python(text: str) -> bool:
    try:
        ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True
