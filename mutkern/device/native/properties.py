"""What the stand-in for CUDA's runtime says about the simulated GPU."""

import functools
import shlex
import subprocess

from mutkern import cache
from mutkern.device.base import SIMULATED_MULTIPROCESSORS, DeviceError
from mutkern.device.capabilities import CAPABILITIES

MEMORY_BYTES, DRIVER_VERSION = 16 * 2**30, 13000


def _properties(capability: int) -> dict[str, tuple[int | None, int]]:
    """The fields of cudaDeviceProp, each with the number of its cudaDeviceAttr and its value."""
    limits = CAPABILITIES[capability]
    return {
        "totalGlobalMem": (None, MEMORY_BYTES),
        "maxThreadsPerBlock": (1, 1024),
        **{f"maxThreadsDim[{axis}]": (2 + axis, size) for axis, size in enumerate((1024, 1024, 64))},
        **{f"maxGridSize[{axis}]": (5 + axis, size) for axis, size in enumerate((2**31 - 1, 65535, 65535))},
        "sharedMemPerBlock": (8, 48 * 1024),
        "totalConstMem": (9, 64 * 1024),
        "warpSize": (10, 32),
        "regsPerBlock": (12, 2**16),
        "multiProcessorCount": (16, SIMULATED_MULTIPROCESSORS),
        "integrated": (18, 0),
        "canMapHostMemory": (19, 1),
        "concurrentKernels": (31, 1),
        "memoryBusWidth": (37, 256),
        "l2CacheSize": (38, 2**20),
        "maxThreadsPerMultiProcessor": (39, limits.resident_threads),
        "unifiedAddressing": (41, 1),
        "major": (75, capability // 10),
        "minor": (76, capability % 10),
        "sharedMemPerMultiprocessor": (81, limits.shared_bytes + 1024),
        "regsPerMultiprocessor": (82, 2**16),
        "managedMemory": (83, 1),
        "cooperativeLaunch": (95, 1),
        "sharedMemPerBlockOptin": (97, limits.shared_bytes),
        "maxBlocksPerMultiProcessor": (106, 24),
        "reservedSharedMemPerBlock": (111, 1024),
        "memoryPoolsSupported": (115, 1),
    }


def attributes(capability: int) -> dict[int, int]:
    clocks_and_mode = {13: 1_500_000, 36: 5_000_000, 20: 0}  # CUDA 13 has them only as attributes
    return clocks_and_mode | {number: value for number, value in _properties(capability).values() if number}


@functools.cache
def structure(capability: int, headers: str) -> bytes:
    """The bytes of cudaDeviceProp. Its layout depends on the headers, so a C program writes it."""
    fields = "".join(f"p.{name} = {value};" for name, (_, value) in _properties(capability).items())
    source = f"""#include <stdio.h>
#include <cuda_runtime_api.h>
struct cudaDeviceProp p = {{"NVIDIA (simulated)"}};
int main(void) {{ {fields} fwrite(&p, sizeof p, 1, stdout); }}"""

    def run() -> str:
        with cache.scratch() as folder:
            try:
                line = ["cc", "-x", "c", "-", *shlex.split(headers), "-o", str(folder / "properties")]
                subprocess.run(line, input=source.encode(), check=True, capture_output=True)
                return subprocess.run(line[-1:], check=True, capture_output=True).stdout.hex()
            except (OSError, subprocess.CalledProcessError) as error:
                raise DeviceError(f"cannot find the layout of cudaDeviceProp: {error}") from None

    return bytes.fromhex(cache.remember("device-properties", cache.digest(source, headers), run))
