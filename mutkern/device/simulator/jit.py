"""How Numba compiles the scheduler. Every first run waits for that, so nothing is compiled needlessly.

Numba compiles a function again for each constant that it is passed, and for the rows that iterating over an
array gives. So callers wrap constants in `int64`, and index arrays.
"""

from typing import Any

from numba import config, njit

from mutkern import cache

# Numba's own cache would notice a change to a function's file, but not to the constants compiled into it.
CACHE_FOLDER = cache.place("numba", cache.code_version("device/simulator")[:16])


def entry_point(function: Any) -> Any:
    """Compiles a function that Python calls, and caches it with all that it calls."""
    usual, config.CACHE_DIR = config.CACHE_DIR, str(CACHE_FOLDER)
    try:
        return njit(cache=True, nogil=True, no_cfunc_wrapper=True)(function)
    finally:
        config.CACHE_DIR = usual


# For a function that allocates nothing, and that only compiled code calls. Python cannot call it.
_INNER = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy"}
inner = njit(**_INNER)
# For one that runs in every turn. Passing its arrays would take longer than its work.
inlined = njit(**_INNER, forceinline=True)
