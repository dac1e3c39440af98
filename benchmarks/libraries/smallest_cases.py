"""A pytest plugin that keeps only the smallest case of each of two test functions.

Functions that contain one of the words in WORDS come before all others. Cases that a mark skips come last.
The function in LEFT_OUT is never kept.
"""

import inspect
import itertools
import math
import os
import re

import pytest
from _pytest.skipping import evaluate_skip_marks, evaluate_xfail_marks

FUNCTIONS = 2


def size(value: object) -> int:
    """The product of the integers in a parameter. Tests often pass over a size of 1, so it counts as 2."""
    if isinstance(value, dict):
        return size(list(value.values()))
    if isinstance(value, list | tuple):
        return math.prod(map(size, value))
    return max(value, 2) if type(value) is int else 1


def size_of(item: pytest.Function) -> int:
    return size(item.callspec.params) if hasattr(item, "callspec") else 2**62


def is_skipped(item: pytest.Function) -> bool:
    return bool(evaluate_skip_marks(item) or evaluate_xfail_marks(item))


def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    words = [rf"\b{re.escape(word)}\b" for word in os.environ["WORDS"].split()]
    by_function: dict[str, list[pytest.Function]] = {}
    for item in items:
        by_function.setdefault(item.nodeid.partition("[")[0], []).append(item)
    by_function.pop(os.environ.get("LEFT_OUT", ""), None)
    groups = [sorted(group, key=size_of) for group in by_function.values()]
    named = [g for g in groups if words and re.search("|".join(words), inspect.getsource(g[0].function))]

    smallest = (next(itertools.filterfalse(is_skipped, group), group[0]) for group in named or groups)
    items[:] = sorted(smallest, key=lambda item: (is_skipped(item), size_of(item)))[:FUNCTIONS]
