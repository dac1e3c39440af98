"""Finds installed packages that do not suit mutkern, each other or the driver, and says what to install.

mutkern's requirements put no limit on torch, Triton or CUDA, because pip would meet a limit by replacing a
working torch. The limits are checked here instead. Nothing here imports those packages.
"""

import contextlib
import re
from collections.abc import Iterator
from importlib import metadata

from mutkern.errors import MutkernError

_OLDEST = {"torch": (2, 10), "triton": (3, 6)}
_NEWEST_TESTED_TRITON = (3, 9)
# The packages that hold NVRTC and its headers, by the major version of CUDA.
_NVRTC = {
    12: ("nvidia-cuda-nvrtc-cu12", "nvidia-cuda-runtime-cu12"),
    13: ("nvidia-cuda-nvrtc", "nvidia-cuda-runtime"),
}


def _version(package: str) -> tuple[int, ...] | None:
    """The major and minor version of a package, or None if it is not installed."""
    try:
        return tuple(map(int, re.findall(r"\d+", metadata.version(package))[:2]))
    except metadata.PackageNotFoundError:
        return None


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def require_supported() -> None:
    """Raises MutkernError if torch or Triton is too old for mutkern."""
    for package, oldest in _OLDEST.items():
        if (found := _version(package)) and found < oldest:
            raise MutkernError(
                f"{package} {_dotted(found)} is installed, and mutkern needs {_dotted(oldest)} or later. "
                "Upgrade it, or use another environment. `pip install torch==2.10.0` gives a CUDA 12 build "
                "of torch with its Triton, and later releases on PyPI are for CUDA 13"
            )


@contextlib.contextmanager
def explaining_old_packages() -> Iterator[None]:
    """If a name is missing and torch or Triton is too old, raises the error that says so instead."""
    try:
        yield
    except (ImportError, AttributeError):
        require_supported()
        raise


def nvrtc_command(cuda: int) -> str:
    """The command that installs NVRTC and its headers for a major version of CUDA."""
    return f"pip install {' '.join(_NVRTC[12 if cuda < 13 else 13])}"


def mismatches(torch_cuda: int | None, driver_cuda: int | None) -> list[str]:
    """Each mismatch with its cure. The arguments are major versions of CUDA, or None where there is none."""
    found = []
    if (triton := _version("triton")) and triton > _NEWEST_TESTED_TRITON:
        found.append(
            f"Triton {_dotted(triton)} is newer than {_dotted(_NEWEST_TESTED_TRITON)}, the last that mutkern "
            "was tested with, so kernels may fail or give other results. Use an environment with "
            f'`pip install torch "triton=={_dotted(_NEWEST_TESTED_TRITON)}.*"`.'
        )
    if torch_cuda and driver_cuda and torch_cuda > driver_cuda:
        return [
            *found,
            f"torch is built for CUDA {torch_cuda}, but the driver supports only CUDA {driver_cuda}. "
            "Update the driver, or install a CUDA 12 build of torch, such as `pip install torch==2.10.0`.",
        ]
    # A newer driver also runs older packages, so it matters only if it is older.
    if not (cuda := torch_cuda or driver_cuda):
        return found
    reason = f"torch is built for CUDA {cuda}" if torch_cuda else f"the driver supports only CUDA {cuda}"

    def differs(major: int) -> bool:
        return major != cuda if torch_cuda else major > cuda

    if (bindings := _version("cuda-bindings")) and differs(bindings[0]):
        found.append(
            f"cuda-bindings is for CUDA {bindings[0]}, but {reason}. "
            f'Run `pip install "cuda-bindings=={cuda}.*"`.'
        )
    for major, packages in _NVRTC.items():
        is_unused = major > cuda and _version(_NVRTC[12][0])  # mutkern then loads NVRTC 12
        if differs(major) and _version(packages[0]) and not is_unused:
            found.append(
                f"NVRTC {major} is installed, but {reason}. "
                f"Run `pip uninstall {' '.join(packages)}`, and then `{nvrtc_command(cuda)}`."
            )
        if differs(major) and _version(cupy := f"cupy-cuda{major}x"):
            found.append(
                f"CuPy is for CUDA {major}, but {reason}. "
                f"Run `pip uninstall {cupy}`, and then `pip install cupy-cuda{cuda}x`."
            )
    return found
