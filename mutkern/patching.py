"""Changes attributes of other packages temporarily.

unittest.mock is not used, because it imports asyncio and inspects the objects that it patches.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_ABSENT = object()
# These packages get the real answers about CUDA. Otherwise they would try to start a GPU that does not exist.
_INTERNAL_PACKAGES = ("torch", "triton", "numba", "mutkern")


@contextlib.contextmanager
def patched(owner: Any, **attributes: Any) -> Iterator[None]:
    """Sets attributes of `owner` inside a `with` block. An inherited one is inherited again afterwards."""
    before = {name: vars(owner).get(name, _ABSENT) for name in attributes}
    try:
        for name, value in attributes.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, value)


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def is_external(frame: FrameType) -> bool:
    """Whether this is the user's code, or that of a package which mutkern does not itself run on."""
    return package_of(frame) not in _INTERNAL_PACKAGES


def choose_by_caller(fake: Callable[..., Any], real: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that calls `fake` for external code, and `real` for any other."""
    real = vars(real).get("mutkern_real", real)  # if it is such a function already

    def answer(*args: Any, **kwargs: Any) -> Any:
        return (fake if is_external(sys._getframe(1)) else real)(*args, **kwargs)

    vars(answer).update(vars(real), __name__=real.__name__, mutkern_real=real)
    return answer
