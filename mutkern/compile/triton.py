"""Intercepts `kernel[grid](...)` calls. Triton compiles the kernel to PTX, and a callback launches it."""

import contextlib
import functools
import json
import operator
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton.testing
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.compiler.errors import CompilationError
from triton.runtime import driver

from mutkern import cache, monkeypatches
from mutkern.compile import triton_details
from mutkern.compile.kernel import Attributes, CompileError, Dim3, Kernel
from mutkern.compile.triton_arguments import typed_arguments
from mutkern.patching import is_external
from mutkern.private_api import CUDABackend, FileCacheManager, triton_key
from mutkern.ptx import fp8, lines, syntax
from mutkern.ptx.extract import extract

# Called with the kernel, grid, threads in a block, dynamic shared bytes, arguments and attributes.
LaunchCallback = Callable[[Kernel, Dim3, int, int, list[Any], Attributes], None]

MULTIPROCESSORS = 16
_PROPERTIES = {"multiprocessor_count": MULTIPROCESSORS, "max_num_regs": 65536, "warpSize": 32}
_PROPERTIES |= {"sm_clock_rate": 1_500_000, "mem_clock_rate": 5_000_000, "mem_bus_width": 256}


def warm_up(arch: int, is_all_routed: bool = False) -> None:
    """Makes Triton hash its own installation. That is slow, so it is done once before workers fork."""
    _remembered_key()
    if not is_all_routed:
        triton_key()
    CUDABackend(GPUTarget("cuda", arch, 32)).hash()


@functools.cache
def _remembered_key() -> str:
    """Triton's hash of its files, which would take each new process most of a second."""
    home = Path(triton.__file__).parent
    found = ((str(path), path.stat()) for kind in ("py", "so") for path in sorted(home.rglob(f"*.{kind}")))
    files = [(name, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for name, status in found]
    return str(cache.remember("triton-keys", cache.digest(files), triton_key))


@contextlib.contextmanager
def routed(
    arch: int, shared_limit: int, launcher: LaunchCallback, capability: int = 0, lines_of: str = ""
) -> Iterator[None]:
    """A context in which Triton sends its launches to `launcher`.

    Outside it Triton is unchanged, because a checker may launch kernels of its own. Kernels are compiled
    for `arch`, but a library that asks for the target is told `capability`, if that is given.

    With `lines_of`, the PTX keeps its line information. It must identify the files, as Triton's keys do not.
    """
    with knobs.cache.scope(), knobs.compilation.scope():
        knobs.cache.dir, knobs.cache.manager_class = str(cache.place("triton")), _CheckedCache
        knobs.compilation.disable_line_info = not lines_of
        knobs.compilation.store_binary_only = True
        with (
            monkeypatches.triton_backend(
                _Driver(arch, capability or arch, shared_limit, launcher, lines_of), _extract_ptx
            ),
            monkeypatches.triton_compiled_kernel(triton_details.initialise),
            monkeypatches.triton_installation_key(lambda: _remembered_key() + lines_of),
        ):
            yield


def compile_error(error: BaseException) -> CompileError | None:
    """Converts an error of either compiler to a one-line CompileError. Any other error gives None."""
    if isinstance(error, CompileError):
        return error
    return CompileError(_root_cause(error)) if isinstance(error, CompilationError) else None


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return str(getattr(error, "error_message", None) or error).strip().splitlines()[-1]


def _extract_ptx(backend: Any, ptx: str, metadata: dict[str, Any], *_: Any) -> bytes:
    """Replaces Triton's assembler step, so that the "cubin" of a kernel is its PTX."""
    ptx = ptx if knobs.compilation.disable_line_info else lines.as_pragmas(ptx)
    return extract(syntax.parse(ptx), metadata["name"]).encode()


class _CheckedCache(FileCacheManager):  # type: ignore[misc]
    """Triton's file cache, with checksums.

    Triton trusts its files. A damaged one would raise an error in a kernel call, which would look like a
    detection.
    """

    def put_group(self, filename: str, group: dict[str, str]) -> None:
        sums = {name: zlib.crc32(Path(path).read_bytes()) for name, path in group.items()}
        cache.put("triton-groups", cache.digest(self.key, filename), json.dumps(sums).encode())

    def get_group(self, filename: str) -> dict[str, str] | None:
        sums = json.loads(cache.get("triton-groups", cache.digest(self.key, filename)) or "{}")
        paths = {name: Path(self.cache_dir, name) for name in sums}
        if all(p.is_file() and zlib.crc32(p.read_bytes()) == sums[name] for name, p in paths.items()):
            return {name: str(path) for name, path in paths.items()}
        return None


class _Driver:
    """The part of Triton's driver interface that compiling and launching need."""

    def __init__(
        self, arch: int, capability: int, shared_limit: int, launcher: LaunchCallback, lines_of: str
    ) -> None:
        self.arch, self.capability, self.launcher = arch, capability, launcher
        self._key = f"mutkern-sm{arch}-{capability}-{shared_limit}{lines_of}"
        # Tests that ask for sm_90 commonly expect the same 8-bit floats as torch gives.
        convert = fp8.rounded_once if arch < 90 <= capability else str
        self.utils = SimpleNamespace(
            # No module handle, so Triton never tries to unload one; the PTX stands for the function.
            load_binary=lambda name, ptx, shared, device: (None, convert(ptx.decode()), 0, 0, 1024),
            get_device_properties=lambda device: {"max_shared_mem": shared_limit, **_PROPERTIES},
        )

    def get_current_device(self) -> str | int:
        # Triton keys its in-memory caches by this, which keeps ours apart from a real device's.
        return 0 if is_external(sys._getframe(1)) else self._key

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", self.capability if is_external(sys._getframe(1)) else self.arch, 32)

    def get_device_capability(self, device: object = None) -> tuple[int, int]:
        return divmod(self.capability, 10)

    def get_benchmarker(self) -> Callable[..., Any]:
        return triton.testing.do_bench  # type: ignore[no-any-return]

    def get_device_interface(self) -> Any:
        raise syntax.PtxError("mutkern cannot time a kernel, as triton.testing.do_bench would")

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda", 0)

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        return functools.partial(_launch, tuple(source.signature.values()), metadata)


def _launch(
    signature: tuple[Any, ...], metadata: Any, x: int, y: int, z: int, _: int, ptx: str, *rest: Any
) -> None:
    x, y, z = map(operator.index, (x, y, z))  # a size may be a tensor
    if x * y * z == 0:  # Triton's own launcher skips an empty grid
        return
    x *= metadata.num_ctas  # a program is a cluster
    typed = typed_arguments(signature, rest[4:], metadata, x * y * z)  # after metadata and hooks
    kernel = Kernel(metadata.name, ptx, tuple(parameter for parameter, _ in typed))
    attributes = Attributes((metadata.num_ctas, 1, 1) if metadata.num_ctas > 1 else None, metadata.launch_pdl)
    arguments = [value for _, value in typed]
    driver.active.launcher(kernel, (x, y, z), 32 * metadata.num_warps, metadata.shared, arguments, attributes)
