"""What `torch.cuda`, `torch.accelerator` and nvidia-smi say about the simulated GPU."""

from __future__ import annotations

import contextlib
import functools
import uuid
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from mutkern import cache
from mutkern.compile.triton import MULTIPROCESSORS
from mutkern.device.base import NotSimulated
from mutkern.device.capabilities import CAPABILITIES
from mutkern.files import write_atomically

Functions = dict[str, Callable[..., Any]]

CUDA_VERSION = "12.8"  # the first that has every capability which can be reported
_NAME, _MEMORY_BYTES = "NVIDIA (simulated)", 16 * 2**30
_CLOCK_MHZ, _MEMORY_CLOCK_MHZ = 1500, 5000


class NoOp:
    """A fake device context, or a stream of CuPy, whose methods do nothing."""

    cuda_stream = ptr = stream_id = device_index = priority = 0
    device: Any = torch.device("cuda", 0)

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __enter__(self) -> NoOp:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def _nothing(self, *_: Any, **__: Any) -> None:
        pass

    synchronize = record = wait = wait_stream = wait_event = use = _nothing

    def record_event(self, event: NoOp | None = None) -> NoOp:
        return event or NoOp()

    def query(self) -> bool:
        return True

    def elapsed_time(self, other: object) -> float:
        return 1.0


class CUDAGraph:
    """A build of torch for CUDA would make a real graph, which the simulator's launches never enter."""

    def __init__(self, *_: Any, **__: Any) -> None:
        raise NotSimulated("the simulator does not imitate this part of CUDA (CUDA graphs)")


class Properties(SimpleNamespace):
    """The result of `torch.cuda.get_device_properties`."""


class PhiloxGenerator:
    """The GPU's default generator, whose state is a seed and an offset that kernels read and advance.

    Both follow from the CPU's generator, which makes all other random numbers in the simulator.
    """

    device = torch.device("cuda", 0)

    def __init__(self) -> None:
        self._states: dict[int, torch.Tensor] = {}  # of the CPU's generator, by offset

    def manual_seed(self, seed: int) -> PhiloxGenerator:
        torch.default_generator.manual_seed(seed)
        return self

    def initial_seed(self) -> int:
        return torch.initial_seed()

    def get_offset(self) -> int:
        state = torch.get_rng_state()
        self._states[offset := 4 * (zlib.crc32(state.numpy().tobytes()) >> 4)] = state
        return offset

    def set_offset(self, offset: int) -> None:
        if offset in self._states:
            torch.set_rng_state(self._states[offset])
        else:
            torch.rand(1, device="cpu")

    def get_state(self) -> torch.Tensor:
        return torch.tensor([self.initial_seed() % 2**63, self.get_offset()], device="cpu").view(torch.uint8)

    def set_state(self, state: torch.Tensor) -> None:
        self.set_offset(int(state.view(torch.int64)[1]))


def _constants(answers: dict[str, Any]) -> Functions:
    def constant(value: object) -> Callable[..., Any]:
        return lambda *_, **__: value

    return {name: constant(value) for name, value in answers.items()}


def _common_answers() -> dict[str, Any]:
    return {
        "is_available": True,
        "device_count": 1,
        **dict.fromkeys(("memory_allocated", "max_memory_allocated"), 0),
        **dict.fromkeys(("memory_reserved", "max_memory_reserved"), 0),
        **dict.fromkeys(("empty_cache", "reset_peak_memory_stats")),
    }


@functools.cache
def cuda_functions(capability: int) -> Functions:
    (major, minor), limits = divmod(capability, 10), CAPABILITIES[capability]
    properties = Properties(
        name=_NAME,
        gcnArchName=_NAME,
        uuid=uuid.UUID(int=0),
        major=major,
        minor=minor,
        total_memory=_MEMORY_BYTES,
        multi_processor_count=MULTIPROCESSORS,
        warp_size=32,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=limits.resident_threads,
        regs_per_multiprocessor=65536,
        shared_memory_per_block=48 * 1024,
        shared_memory_per_block_optin=limits.shared_bytes,
        shared_memory_per_multiprocessor=limits.shared_bytes + 1024,
        L2_cache_size=2**25,
        clock_rate=1000 * _CLOCK_MHZ,
        memory_clock_rate=1000 * _MEMORY_CLOCK_MHZ,
        memory_bus_width=256,
        is_integrated=0,
        is_multi_gpu_board=0,
    )
    answers = _common_answers() | {
        **dict.fromkeys(("is_initialized", "is_bf16_supported", "is_tf32_supported"), True),
        "is_current_stream_capturing": False,
        "current_device": 0,
        "get_arch_list": [f"sm_{capability}"],
        "get_device_capability": (major, minor),
        "get_device_name": _NAME,
        "get_device_properties": properties,
        "mem_get_info": (_MEMORY_BYTES, _MEMORY_BYTES),
        **dict.fromkeys(("init", "set_device", "ipc_collect", "reset_max_memory_allocated")),
    }
    seed = torch.default_generator.manual_seed
    return _constants(answers) | {
        "manual_seed": seed,
        "manual_seed_all": seed,
        "initial_seed": torch.initial_seed,
        "get_rng_state": lambda *_, **__: torch.get_rng_state(),
        "set_rng_state": lambda state, *_, **__: torch.set_rng_state(state),
    }


@functools.cache
def accelerator_functions() -> Functions:
    own = {"current_accelerator": torch.device("cuda"), "current_device_index": 0, "set_device_index": None}
    return _constants(_common_answers() | own)


@contextlib.contextmanager
def _nvtx_range(*_: Any, **__: Any) -> Iterator[None]:
    yield


def nvtx_functions() -> Functions:
    answers = dict.fromkeys(("range_push", "range_pop", "range_start", "range_end", "mark"), 0)
    return _constants(answers) | {"range": _nvtx_range}


_NVIDIA_SMI = """#!/bin/sh
for word; do case $word in
  --query-gpu=*) fields=${{word#*=}};;
  --format=*) format=$word;;
esac; done
[ -z "$fields" ] && echo "GPU 0: {name}" && exit
for field in $(echo "$fields" | tr , ' '); do
  case $field in
{cases}
    *) echo "the simulated GPU has no $field" >&2; exit 2;;
  esac
  case $format in *nounits*) unit=;; esac
  row="${{row:+$row, }}$value${{unit:+ $unit}}"
done
case $format in *noheader*) ;; *) echo "$fields";; esac
echo "$row"
"""


def nvidia_smi_folder(capability: int) -> Path:
    """A folder with a stand-in for nvidia-smi, which some libraries run to learn the vendor of the GPU."""
    fields = {
        "name|gpu_name": (_NAME, ""),
        "index": (0, ""),
        "count": (1, ""),
        "compute_cap": (capability / 10, ""),
        "memory.total|memory.free": (_MEMORY_BYTES >> 20, "MiB"),
        "memory.used": (0, "MiB"),
        "clocks.max.sm|clocks.current.sm|clocks.sm": (_CLOCK_MHZ, "MHz"),
        "clocks.max.memory|clocks.current.memory": (_MEMORY_CLOCK_MHZ, "MHz"),
    }
    cases = (f"    {names}) value='{value}' unit={unit};;" for names, (value, unit) in fields.items())
    text = _NVIDIA_SMI.format(name=_NAME, cases="\n".join(cases))
    path = cache.place("tools", f"nvidia-smi-{cache.digest(text)[:16]}") / "nvidia-smi"
    if not path.is_file():
        write_atomically(path, text.encode())
    path.chmod(0o755)
    return path.parent
