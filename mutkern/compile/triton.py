"""Intercepts `kernel[grid](...)` calls. Triton compiles the kernel to PTX, and a callback launches it."""

import contextlib
import functools
import gc
import itertools
import json
import operator
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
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
from mutkern.compile.kernel import CompileError, Dim3, Kernel, Parameter
from mutkern.patching import is_external
from mutkern.private_api import CUDABackend, FileCacheManager, triton_key, without_torch_modes
from mutkern.ptx import fp8, lines, syntax
from mutkern.ptx.extract import extract

# Called with the kernel, grid, threads in a block, dynamic shared bytes and arguments.
LaunchCallback = Callable[[Kernel, Dim3, int, int, list[Any]], None]

_SCALAR_KINDS = {"fp": "float", "bf": "bfloat", "i": "int", "u": "uint"}
MULTIPROCESSORS = 16
_PROPERTIES = {"multiprocessor_count": MULTIPROCESSORS, "max_num_regs": 65536, "warpSize": 32}
_PROPERTIES |= {"sm_clock_rate": 1_500_000, "mem_clock_rate": 5_000_000, "mem_bus_width": 256}
_MOST_HOLDERS = 200
_ANY_POINTER = Parameter("void", 1, pointer=True)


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
    if metadata.global_scratch_size or metadata.num_ctas != 1:
        raise syntax.PtxError("Triton kernels with global scratch memory or clusters are not supported")
    x, y, z = map(operator.index, (x, y, z))  # a size may be a tensor
    if x * y * z == 0:  # Triton's own launcher skips an empty grid
        return
    given = enumerate(zip(signature, rest[4:], strict=True), 1)  # after two kinds of metadata and two hooks
    typed = [
        (replace(p, position=n), v) for n, (name, value) in given for p, v in _flatten((name,), (value,))
    ]
    typed += [(_ANY_POINTER, None)] * 2  # Triton appends pointers to two scratch areas
    kernel = Kernel(metadata.name, ptx, tuple(parameter for parameter, _ in typed))
    arguments = [_as_tensor(value) if parameter.pointer else value for parameter, value in typed]
    driver.active.launcher(kernel, (x, y, z), 32 * metadata.num_warps, metadata.shared, arguments)


def _as_tensor(pointer: Any) -> Any:
    """Triton takes any object with a `data_ptr` method. It must hold the tensor that it points into."""
    if isinstance(pointer, torch.Tensor) or not hasattr(pointer, "data_ptr"):
        return pointer
    address, holders = pointer.data_ptr(), [pointer]
    with without_torch_modes():
        for holder in itertools.islice(holders, _MOST_HOLDERS):
            if not isinstance(holder, torch.Tensor):
                holders += [held for held in gc.get_referents(holder) if not callable(held)]
            elif 0 <= (offset := address - (storage := holder.untyped_storage()).data_ptr()) <= len(storage):
                return torch.zeros(0, dtype=torch.uint8, device=holder.device).set_(storage)[offset:]
    raise syntax.PtxError(f"mutkern cannot find the tensor that a {type(pointer).__name__} points into")


def _flatten(types: tuple[Any, ...], values: tuple[Any, ...]) -> Iterator[tuple[Parameter, Any]]:
    for name, value in zip(types, values, strict=True):
        if isinstance(name, tuple):
            yield from _flatten(name, value)
        elif name.startswith("*"):
            yield _ANY_POINTER, value
        elif name in ("i1", "u1"):
            yield Parameter("bool", 1), value
        elif name != "constexpr":
            kind = name.rstrip("0123456789")
            if kind not in _SCALAR_KINDS:
                raise syntax.PtxError(f"Triton arguments of type {name} are not supported")
            yield Parameter(_SCALAR_KINDS[kind], int(name[len(kind) :]) // 8), value
