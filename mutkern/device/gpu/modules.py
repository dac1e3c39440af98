"""Assembles instrumented PTX for this machine's GPU, and loads it."""

import ctypes
from dataclasses import dataclass, replace
from typing import Any

from cuda.bindings import driver as cu

from mutkern import cache
from mutkern.device.base import DeviceError, KernelCrash, round_up
from mutkern.device.gpu.driver import checked, ptx_version
from mutkern.ptx import instrument, syntax

_REGISTERS_PER_BLOCK, _MOST_REGISTERS = 2**16, 255


class AssemblyError(DeviceError):
    """The driver cannot assemble a kernel. The context can still be used."""


@dataclass(frozen=True)
class LoadedModule:
    """One build of a kernel. Each has its own copy of the kernel's `__device__` variables."""

    handle: Any
    function: Any
    control: Any
    max_threads: int  # in a block. It depends on how many registers the kernel uses
    may_synchronise_grid: bool


def load_module(
    parsed: syntax.Module, arch: int, driver_version: str, checks_addresses: bool, threads: int = 0
) -> LoadedModule:
    """With `threads`, the kernel is held to as few registers as a block of that size needs."""
    instrumented = instrument.instrument(_for_driver(parsed, driver_version), checks_addresses)
    registers = threads and registers_for(threads)
    key = cache.digest(text := instrumented.text, arch, driver_version, registers)
    if (cubin := cache.get("cubin", key)) is None:
        cache.put("cubin", key, cubin := _assemble(text.encode(), registers))
    handle = checked(cu.cuModuleLoadData(cubin))
    function = checked(cu.cuModuleGetFunction(handle, parsed.entry.name.encode()))
    control, _ = checked(cu.cuModuleGetGlobal(handle, instrument.CONTROL_SYMBOL.encode()))
    attribute = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
    return LoadedModule(
        handle,
        function,
        control,
        checked(cu.cuFuncGetAttribute(attribute, function)),
        "%envreg" in text,
    )


def load_unchanged(ptx: str, driver_version: str) -> Any:
    """Returns the function of one of mutkern's own kernels, which needs no instruments."""
    parsed = _for_driver(syntax.parse(ptx), driver_version)
    handle = checked(cu.cuModuleLoadData(_assemble(parsed.text.encode(), 0)))
    return checked(cu.cuModuleGetFunction(handle, parsed.entry.name.encode()))


def _for_driver(parsed: syntax.Module, driver_version: str) -> syntax.Module:
    """The driver refuses a PTX version that is newer than itself, even if it knows every instruction."""
    return replace(parsed, version=min(parsed.version, ptx_version(*map(int, driver_version.split(".")))))


def registers_for(threads: int) -> int:
    """The most for each thread of a block. They are given out in eights, to four warps at a time."""
    return min(_REGISTERS_PER_BLOCK // round_up(threads, 128) // 8 * 8, _MOST_REGISTERS)


def _assemble(text: bytes, registers: int) -> bytes:
    log, keys = bytearray(4096), cu.CUjit_option
    options = {keys.CU_JIT_ERROR_LOG_BUFFER: log, keys.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES: len(log)}
    options |= {keys.CU_JIT_MAX_REGISTERS: registers} if registers else {}
    linker = checked(cu.cuLinkCreate(len(options), list(options), list(options.values())))
    try:
        ptx = cu.CUjitInputType.CU_JIT_INPUT_PTX
        checked(cu.cuLinkAddData(linker, ptx, text + b"\0", len(text) + 1, b"kernel", 0, [], []))
        address, size = checked(cu.cuLinkComplete(linker))
        return ctypes.string_at(int(address), size)
    except DeviceError as error:
        first_line = log.partition(b"\0")[0].decode(errors="replace").partition("\n")[0]
        if "too much shared data" in first_line:
            raise KernelCrash(first_line) from None
        raise AssemblyError(f"the driver cannot assemble the kernel: {first_line or error}") from None
    finally:
        cu.cuLinkDestroy(linker)
