"""A pytest plugin that leaves out large cases, and most cases of a test that has very many.

It keeps only the functions that contain one of the words in WORDS, if any does. Of each it keeps the cases of
at most LARGEST elements, or else the smallest ones, and of those a seeded sample of at most MOST.
"""

import inspect
import os
import random
import re

import pytest
from smallest_cases import is_skipped, size_of

LARGEST, MOST = 2**18, 24


@pytest.hookimpl(tryfirst=True)  # before --deselect, which must not change the sample
def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    words = "|".join(rf"\b{re.escape(word)}\b" for word in os.environ["WORDS"].split())
    by_function: dict[str, list[pytest.Function]] = {}
    for item in items:
        by_function.setdefault(item.nodeid.partition("[")[0], []).append(item)
    groups = list(by_function.values())
    named = [group for group in groups if words and re.search(words, inspect.getsource(group[0].function))]
    kept = {item for item in items if "_edge_cases" in item.name}  # the tests that a patch adds
    for group in named or groups:
        group = [item for item in group if not is_skipped(item)] or group
        limit = max(LARGEST, min(map(size_of, group)))
        small = [item for item in group if size_of(item) <= limit]
        kept.update(random.Random(0).sample(small, min(MOST, len(small))))
    items[:] = [item for item in items if item in kept]
