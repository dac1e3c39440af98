"""What a library may ask of a compiled Triton kernel. Few do, so it is worked out only on demand."""

import re
import subprocess
from collections.abc import Callable
from typing import Any

import triton
from triton import knobs
from triton.compiler import CompiledKernel

from mutkern import cache
from mutkern.errors import MachineError
from mutkern.ptx.syntax import PtxError

_STAGES = ("ttir", "ttgir", "llir")
_initialise = CompiledKernel.__init__


def initialise(kernel: Any, *args: Any) -> None:
    """Replaces the constructor of Triton's compiled kernels."""
    _initialise(kernel, *args)
    kernel.__class__ = _Detailed
    kernel.asm = _Assembly(kernel.asm, lambda: _all_stages(kernel), ptx=kernel.kernel.decode())


class _Detailed(CompiledKernel):  # type: ignore[misc]
    """Launch code divides by the number of registers to size a grid, so that must be the real one."""

    n_regs = property(lambda self: _usage(self.kernel)[0], lambda self, _: None)
    n_spills = property(lambda self: _usage(self.kernel)[1], lambda self, _: None)


class _Assembly(dict[str, Any]):
    """A kernel's `asm`. The cache holds only the PTX, since the other stages are several times as large."""

    def __init__(self, stored: dict[str, Any], compile_again: Callable[[], dict[str, Any]], ptx: str) -> None:
        super().__init__({"ptx": ptx} | stored)
        self._compile_again = compile_again

    def __contains__(self, stage: object) -> bool:
        return stage in _STAGES or super().__contains__(stage)

    def __missing__(self, stage: str) -> Any:
        if stage == "sass":
            raise PtxError("mutkern runs PTX, so a Triton kernel has no SASS")
        if stage not in _STAGES:
            raise KeyError(stage)
        stages = self._compile_again()
        self.update({name: stages[name] for name in _STAGES if name in stages})
        return dict(self)[stage]

    def get(self, stage: str, default: Any = None) -> Any:
        return self[stage] if stage in self else default  # noqa: SIM401, since dict.get ignores __missing__


def _all_stages(kernel: Any) -> dict[str, Any]:
    scalars = {k: v for k, v in kernel.metadata._asdict().items() if isinstance(v, int | str)}
    with cache.scratch() as folder, knobs.cache.scope(), knobs.compilation.scope():
        knobs.cache.dir, knobs.cache.manager_class = str(folder), None
        knobs.compilation.store_binary_only = False
        return dict(triton.compile(kernel.src, kernel.metadata.target, scalars).asm)


def _usage(ptx: bytes) -> tuple[int, int]:
    """The registers and the spilled words of a thread, as Triton's own assembler allocates them."""
    (target, arch), *_ = re.findall(r"\.target\s+(sm_(\d+)\w?)", ptx.decode())
    assembler = knobs.nvidia.ptxas_blackwell if int(arch) >= 100 else knobs.nvidia.ptxas

    def assemble() -> tuple[int, int]:
        with cache.scratch() as folder:
            (folder / "kernel.ptx").write_bytes(ptx)
            command = [assembler.path, "-v", f"--gpu-name={target}", "kernel.ptx"]
            log = subprocess.run(command, cwd=folder, capture_output=True, text=True).stderr
        registers, frame = re.search(r"Used (\d+) registers", log), re.search(r"(\d+) bytes stack frame", log)
        if not registers:
            raise MachineError(f"ptxas cannot count a kernel's registers: {log.strip()[-200:]}")
        return int(registers[1]), int(frame[1]) // 4 if frame else 0

    registers, spills = cache.remember("registers", cache.digest(ptx.decode(), assembler.version), assemble)
    return registers, spills
