"""The two devices that run PTX: a GPU, and a simulator for machines without one."""

import functools
import platform
from dataclasses import dataclass, replace

from mutkern.device.base import SIMULATED_ARCH, Device
from mutkern.device.capabilities import SIMULATORS
from mutkern.device.gpu.driver import NoGpu, free_memory_by_gpu, identify
from mutkern.errors import Halted, MutkernError


@dataclass(frozen=True)
class Target:
    """The device that was chosen. The main process can hold it and send it to workers without opening it."""

    device: str  # "cpu" or "cuda"
    arch: int
    hardware: str
    driver: str | None = None
    capability: int | None = None  # that the simulator is to report, instead of `arch`

    def lacks(self, capability: int | None) -> str:
        """Says why code that needs a GPU of this architecture cannot run here. It is empty if it can."""
        if capability is None or (self.device, self.arch) == ("cuda", capability):
            return ""
        own = f"sm_{self.arch}" if self.device == "cuda" else "the simulator"
        return f"it needs a GPU of sm_{capability}, and this is {own}"


def choose(name: str) -> Target:
    """Resolves a value of --device to a target. "auto" takes the simulator if there is no usable GPU."""
    if name in SIMULATORS:
        return replace(choose("cpu"), capability=SIMULATORS[name])
    if name not in ("auto", "cpu", "cuda"):
        raise MutkernError(
            f"unknown device {name!r}; use auto, cpu or cuda, or one of {', '.join(SIMULATORS)}"
        )
    if name != "cpu":
        try:
            return Target("cuda", *identify())
        except NoGpu as error:
            if name == "cuda":
                raise MutkernError(f"no usable GPU: {error}. Use --device cpu for the simulator") from None
    return Target("cpu", SIMULATED_ARCH, f"PTX simulator on {platform.machine()}")


def free_memory(target: Target) -> dict[str, int]:
    """The free bytes of each GPU that can serve as the target, by its name in CUDA_VISIBLE_DEVICES."""
    return free_memory_by_gpu() if target.device == "cuda" else {}


def why_no_gpu() -> str | None:
    """The reason why no GPU can be used, or None if one can."""
    try:
        identify()
    except NoGpu as error:
        return str(error)
    return None


_opened: list[Device] = []


@functools.cache
def open_device(target: Target) -> Device:
    """Returns this process's one instance of the target's device."""
    device: Device
    if target.device == "cuda":
        from mutkern.device.gpu.machine import Gpu

        try:
            device = Gpu()
        except NoGpu as error:
            if "CUDA_ERROR_NO_DEVICE" not in str(error):  # other causes may be temporary
                raise
            raise Halted(f"the GPU has stopped answering: {error}") from None
    else:
        from mutkern.device.simulator.machine import Simulator

        device = Simulator(target.arch, target.capability)
    _opened.append(device)
    return device


def any_broken() -> bool:
    """Whether a device that this process has opened is now unusable."""
    return any(device.is_broken() for device in _opened)
