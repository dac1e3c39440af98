"""Compiles CUDA and Triton source to PTX. Neither compiler needs a GPU."""

import functools
from importlib import metadata


@functools.cache
def versions() -> dict[str, str]:
    """The versions of the packages that affect compiled code or results."""
    from mutkern.compile import nvrtc

    packages = {name: metadata.version(name) for name in ("triton", "torch", "numpy")}
    return {"nvrtc": nvrtc.version(), **packages}
