"""Helpers for the CUDA driver API, which raise errors where the driver returns them."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from cuda.bindings import driver as cu

from mutkern.device.base import DeviceError


class NoGpu(Exception):
    """No GPU can be used. The message gives the reason."""


def checked(result: tuple[Any, ...]) -> Any:
    """Returns the values of a driver call, or raises DeviceError with the name of its error code."""
    if result[0] != cu.CUresult.CUDA_SUCCESS:
        raise DeviceError(result[0].name)
    return result[1] if len(result) == 2 else result[1:]


@contextlib.contextmanager
def current_context(context: Any) -> Iterator[None]:
    checked(cu.cuCtxPushCurrent(context))
    try:
        yield
    finally:
        cu.cuCtxPopCurrent()


def has_started() -> bool:
    """Whether anything in this process has initialised CUDA. A forked child then cannot use it."""
    try:
        return bool(cu.cuDeviceGetCount()[0] == cu.CUresult.CUDA_SUCCESS)
    except Exception:  # there is no driver
        return False


def attribute(name: str) -> int:
    key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(checked(cu.cuDeviceGetAttribute(key, checked(cu.cuDeviceGet(0)))))


def free_memory_by_gpu() -> dict[str, int]:
    """The free bytes of each visible GPU, by its name in CUDA_VISIBLE_DEVICES.

    GPUs of another model than the first are left out.
    """
    devices = [checked(cu.cuDeviceGet(i)) for i in range(checked(cu.cuDeviceGetCount()))]
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names, free = listed.split(",") if listed else map(str, range(len(devices))), {}
    for name, device in zip(names, devices, strict=False):
        if _model(device) == _model(devices[0]):
            with contextlib.suppress(DeviceError):  # the GPU has no room for a context
                free[name.strip()] = _free_bytes(device)
    return free


def _model(device: Any) -> str:
    return str(checked(cu.cuDeviceGetName(256, device)).partition(b"\0")[0].decode())


def _free_bytes(device: Any) -> int:
    context = checked(cu.cuDevicePrimaryCtxRetain(device))
    try:
        with current_context(context):
            return int(checked(cu.cuMemGetInfo())[0])
    finally:
        cu.cuDevicePrimaryCtxRelease(device)


def create_context() -> Any:
    """Creates a context on the current GPU, and makes it current."""
    parameters = (None,) if _bindings_major() >= 13 else ()
    return checked(cu.cuCtxCreate(*parameters, 0, checked(cu.cuCtxGetDevice())))


def _bindings_major() -> int:
    return int(cu.CUDA_VERSION) // 1000


def cuda_version() -> tuple[int, int] | None:
    """The newest version of CUDA that the driver supports, or None if there is no driver."""
    try:
        return divmod(int(checked(cu.cuDriverGetVersion())) // 10, 100)
    except Exception:
        return None


def ptx_version(major: int, minor: int) -> tuple[int, int]:
    """The newest version of PTX that the driver for a version of CUDA accepts."""
    return major - 4, minor - (major == 12 and minor >= 6)  # CUDA 12.5 and 12.6 both have PTX 8.5


def identify() -> tuple[int, str, str]:
    """The architecture and name of the first visible GPU, and the driver's CUDA version.

    It creates no context. Raises NoGpu if there is no GPU that mutkern can use.
    """
    try:
        checked(cu.cuInit(0))
        name = _model(checked(cu.cuDeviceGet(0)))
    except DeviceError as error:
        raise NoGpu(f"the driver reports {error}") from None
    except Exception:  # the bindings' error for a missing library differs between versions
        raise NoGpu("the NVIDIA driver is not installed") from None
    arch = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    major, minor = divmod(checked(cu.cuDriverGetVersion()) // 10, 100)
    if (major, minor) < (12, 2):
        raise NoGpu(f"the driver supports CUDA {major}.{minor}, and 12.2 is needed")
    if major < _bindings_major():
        raise NoGpu(
            f"the driver supports CUDA {major}.{minor}, but cuda-bindings is for CUDA {_bindings_major()}; "
            "`mutkern doctor` says what to install"
        )
    if arch < 80:
        raise NoGpu(f"{name} is sm_{arch}, and sm_80 is needed")
    return arch, name, f"{major}.{minor}"
