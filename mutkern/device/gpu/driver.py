"""The CUDA driver's calls, with errors raised instead of returned."""

from __future__ import annotations

from typing import Any

from cuda.bindings import driver as cu

from mutkern.device.base import DeviceError


class NoGpu(Exception):
    """Why no GPU can be used."""


def checked(result: tuple[Any, ...]) -> Any:
    if result[0] != cu.CUresult.CUDA_SUCCESS:
        raise DeviceError(result[0].name)
    return result[1] if len(result) == 2 else result[1:]


def has_started() -> bool:
    """Whether anything in this process has started CUDA, after which a fork cannot use it."""
    try:
        return bool(cu.cuDeviceGetCount()[0] == cu.CUresult.CUDA_SUCCESS)
    except Exception:  # there is no driver
        return False


def attribute(name: str) -> int:
    key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(checked(cu.cuDeviceGetAttribute(key, checked(cu.cuDeviceGet(0)))))


def identify() -> tuple[int, str, str]:
    """Architecture, name and the driver's CUDA version of the first visible GPU. Creates no context."""
    try:
        checked(cu.cuInit(0))
        name = checked(cu.cuDeviceGetName(256, checked(cu.cuDeviceGet(0)))).partition(b"\0")[0].decode()
    except DeviceError as error:
        raise NoGpu(f"the driver reports {error}") from None
    except Exception:  # the bindings' error for a missing library differs between versions
        raise NoGpu("the NVIDIA driver is not installed") from None
    arch = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    major, minor = divmod(checked(cu.cuDriverGetVersion()) // 10, 100)
    if major < 13:
        raise NoGpu(f"the driver supports CUDA {major}.{minor}, and 13.0 is needed")
    if arch < 80:
        raise NoGpu(f"{name} is sm_{arch}, and sm_80 is needed")
    return arch, name, f"{major}.{minor}"
