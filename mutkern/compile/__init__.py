"""From CUDA or Triton source to PTX. Neither compiler needs a GPU."""

from __future__ import annotations

import functools
from importlib import metadata


@functools.cache
def versions() -> dict[str, str]:
    """Of everything that shapes compiled code or a result."""
    from mutkern.compile import nvrtc

    return {
        "nvrtc": nvrtc.version(),
        **{name: metadata.version(name) for name in ("triton", "torch", "numpy")},
    }
