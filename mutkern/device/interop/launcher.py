"""Helpers for launches whose arguments are raw bytes and addresses, as they are from CuPy and C++."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch

from mutkern.compile import flags
from mutkern.compile.kernel import NO_ATTRIBUTES, Attributes, Parameter
from mutkern.compile.nvrtc import Unit
from mutkern.device.arguments import Raw
from mutkern.device.base import Device, Dim3, KernelCrash

_INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


class Launcher(Protocol):
    """The part of a runner that the launches of external code need."""

    device: Device

    @property
    def fill(self) -> int:
        """The byte that fresh memory holds in this call."""

    def launch_cuda(
        self,
        unit: Unit,
        grid: Dim3,
        block: Dim3,
        shared: int,
        args: Sequence[Any],
        attributes: Attributes = NO_ATTRIBUTES,
    ) -> None: ...


def make_unit(
    source: str, name: str, arch: int, options: Sequence[str], folders: Sequence[Path] = ()
) -> Unit:
    """Makes a compilation unit that contains the source's local headers.

    The headers are then part of its cache key, and can be mutated.
    """
    given = flags.translate(options)
    includes = "".join(f'#include "{header}"\n' for header in given.first_headers)
    source = f"{includes}#line 1\n{source}" if includes else source
    headers = local_headers(source, [*folders, *given.folders, *([Path()] if includes else [])])
    return Unit("kernel.cu", source, name, arch, tuple(headers.items()), given.options)


def local_headers(source: str, folders: Sequence[Path]) -> dict[str, str]:
    headers, pending = dict[str, str](), [(source, list(folders))]
    first_names: dict[Path, str] = {}
    for text, places in pending:
        for name in _INCLUDE.findall(text):
            path = next((place / name for place in places if (place / name).is_file()), None)
            if path is None or name in headers:
                continue
            if (first := first_names.setdefault(path.resolve(), name)) != name:
                headers[name] = f'#include "{first}"\n'  # `#pragma once` must know that it is one file
            else:
                headers[name] = path.read_text(encoding="utf-8-sig")
                pending.append((headers[name], [path.parent, *folders]))
    return headers


def as_argument(parameter: Parameter, data: bytes, memory: Iterable[torch.Tensor]) -> Any:
    """Converts raw bytes to an argument for `bind`.

    A pointer must point into one of the byte tensors in `memory`.
    """
    data = data[: 8 if parameter.pointer else parameter.size].ljust(parameter.size, b"\0")
    if not parameter.pointer:
        return Raw(data)
    if (address := int.from_bytes(data, "little")) == 0:
        return None
    holders = [block for block in memory if 0 <= address - block.data_ptr() <= block.numel()]
    if not holders:
        raise KernelCrash("a pointer argument of the kernel does not point into any tensor")
    block = max(holders, key=lambda block: block.data_ptr())  # one may end where the next begins
    return Raw(block[address - block.data_ptr() :])
