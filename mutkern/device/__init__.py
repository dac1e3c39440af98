"""The two devices that run PTX: a GPU, and a simulator for machines without one."""

from __future__ import annotations

import functools
import platform
from dataclasses import dataclass

from mutkern.device.base import SIMULATED_ARCH, Device
from mutkern.device.gpu.driver import NoGpu, free_memory_by_gpu, identify
from mutkern.errors import Halted, MutkernError


@dataclass(frozen=True)
class Target:
    """A choice of device, which the controller can hold and pass on without opening it."""

    device: str  # "cpu" or "cuda"
    arch: int
    hardware: str
    driver: str | None = None


def choose(name: str) -> Target:
    if name not in ("auto", "cpu", "cuda"):
        raise MutkernError(f"unknown device {name!r}; use auto, cpu or cuda")
    if name != "cpu":
        try:
            return Target("cuda", *identify())
        except NoGpu as error:
            if name == "cuda":
                raise MutkernError(f"no usable GPU: {error}. Use --device cpu for the simulator") from None
    return Target("cpu", SIMULATED_ARCH, f"PTX simulator on {platform.machine()}")


def free_memory(target: Target) -> dict[str, int]:
    """Of each GPU that can serve as the target, by its name in CUDA_VISIBLE_DEVICES."""
    return free_memory_by_gpu() if target.device == "cuda" else {}


def why_no_gpu() -> str | None:
    try:
        identify()
    except NoGpu as error:
        return str(error)
    return None


_opened: list[Device] = []


@functools.cache
def open_device(target: Target) -> Device:
    """The one instance in this process."""
    device: Device
    if target.device == "cuda":
        from mutkern.device.gpu.machine import Gpu

        try:
            device = Gpu()
        except NoGpu as error:
            if "CUDA_ERROR_NO_DEVICE" not in str(error):  # other causes may pass
                raise
            raise Halted(f"the GPU has stopped answering: {error}") from None
    else:
        from mutkern.device.simulator.machine import Simulator

        device = Simulator(target.arch)
    _opened.append(device)
    return device


def any_broken() -> bool:
    return any(device.is_broken() for device in _opened)
