"""Shortens a variant's diff to one line that still shows what changed."""

import difflib
import re

_LONGEST_SIDE, _CONTEXT, _LONGEST_CHANGE = 64, 16, 72
_TOKEN = re.compile(r" ?(?:\d[\w.]*|\w+|[-+*/<>=!&|]+|.)")  # with the space before it
_GAP = " ... "


def one_line_diff(diff: str) -> str:
    """Gives the words that changed, with one word of context on each side.

    If that is long, the code that both sides share is shortened. Every change keeps its start and its end.
    """
    lines = diff.splitlines()[2:]
    old, new = ([word for line in lines if line[:1] == sign for word in line[1:].split()] for sign in "-+")
    if not old or not new or old == new:
        verb = "moved" if old == new else "removed" if old else "added"
        return f"{verb}: {_shortened(_tokens(old or new), _LONGEST_CHANGE // 2, _LONGEST_CHANGE // 2)}"
    head = max(0, _shared_start(old, new) - 1)
    tail = max(0, _shared_start(old[:head:-1], new[:head:-1]) - 1)
    old, new = (words[head : len(words) - tail] for words in (old, new))
    sides = [" ".join(old), " ".join(new)]
    return "  ->  ".join(sides if max(map(len, sides)) <= _LONGEST_SIDE else _around_changes(old, new))


def _shared_start(a: list[str], b: list[str]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _tokens(words: list[str]) -> list[str]:
    return _TOKEN.findall(" ".join(words))


def _around_changes(old_words: list[str], new_words: list[str]) -> list[str]:
    old, new = _tokens(old_words), _tokens(new_words)
    bare = ([token.strip() for token in side] for side in (old, new))
    runs = difflib.SequenceMatcher(None, *bare, autojunk=False).get_opcodes()  # type: ignore[call-overload]
    sides = ["", ""]
    for index, (kind, i, j, k, m) in enumerate(runs):
        ends = (_LONGEST_CHANGE // 2, _LONGEST_CHANGE // 2)
        if kind == "equal":
            ends = (_CONTEXT * (index > 0), _CONTEXT * (index < len(runs) - 1))
        sides = [sides[0] + _shortened(old[i:j], *ends), sides[1] + _shortened(new[k:m], *ends)]
    return [side.strip() for side in sides]


def _shortened(tokens: list[str], head: int, tail: int) -> str:
    """Keeps whole tokens, of about this many characters, at the start and at the end."""
    first, last = _fitting(tokens, head), len(tokens) - _fitting(tokens[::-1], tail)
    if len("".join(tokens[first:last])) <= 2 * len(_GAP):
        return "".join(tokens)
    return "".join(tokens[:first]) + _GAP + "".join(tokens[last:]).lstrip()


def _fitting(tokens: list[str], room: int) -> int:
    """Counts the tokens that start within the room."""
    number = 0
    while room > 0 and number < len(tokens):
        room -= len(tokens[number])
        number += 1
    return number
