"""Translates the flags of nvcc, or of another user of NVRTC, for mutkern's call of NVRTC."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mutkern.errors import MachineError

_LONG_NAMES = {
    "D": "define-macro",
    "U": "undefine-macro",
    "I": "include-path",
    "isystem": "include-path",
    "system-include": "include-path",
    "include": "pre-include",
    "G": "device-debug",
    "default-device": "device-as-default-execution-space",
    "expt-relaxed-constexpr": "device-as-default-execution-space",
    "Xptxas": "ptxas-options",
    "Xcompiler": "compiler-options",
}
_PASSED_WITH_VALUE = "define-macro|undefine-macro|std|ftz|fmad|prec-div|prec-sqrt|maxrregcount|dopt"
_PASSED = (
    "use_fast_math|restrict|device-debug|extra-device-vectorization|device-int128|device-float128"
    "|device-as-default-execution-space|builtin-move-forward|builtin-initializer-list"
)
# These cannot change what a kernel computes. They are for the host's compiler, the linker or diagnostics, or
# they choose the architecture, which is that of the device.
_IDLE_WITH_VALUE = (
    "arch|gpu-architecture|code|gpu-code|gencode|generate-code|compiler-options|Xlinker|linker-options"
    "|Xcudafe|Xfatbin|ccbin|compiler-bindir|t|threads|split-compile|diag-(suppress|warn|error)|Werror"
    "|rdc|relocatable-device-code|cudart|default-stream|optimize|x|l|L|library|library-path|compress-mode"
    "|static-global-template-stub|ptxas-options"
)
_IDLE = (
    r"O\d?|g|debug|w|W[\w-]+|disable-warnings|v|verbose|lineinfo|generate-line-info|m64|fPIC|shared|c|dc"
    r"|device-c|(expt-)?extended-lambda|res-usage|resource-usage|keep|save-temps|src-in-ptx|source-in-ptx"
    r"|forward-unknown-to-host-(compiler|linker)|allow-unsupported-compiler|[lL].+|t\d+|no-cache|minimal"
    r"|display-error-number|err-no"
)
_ASSEMBLER_ARITHMETIC = re.compile(r"fmad[= ]false")


@dataclass(frozen=True)
class Flags:
    """What a compiler's flags mean for a kernel."""

    options: tuple[str, ...]  # for NVRTC
    folders: tuple[Path, ...]  # to search for headers
    first_headers: tuple[str, ...]  # to include before the source


def translate(flags: Sequence[str]) -> Flags:
    """Raises MachineError for a flag that may change a kernel, and that NVRTC cannot follow."""
    options, folders, headers = list[str](), list[Path](), list[str]()
    for flag, name, value in _parse(flags):
        if name == "include-path":
            folders += map(Path, value.split(","))
        elif name == "pre-include":
            headers += value.split(",")
        elif re.fullmatch(f"{_PASSED}|{_PASSED_WITH_VALUE}", name):
            if name not in ("define-macro", "undefine-macro"):  # the last one counts
                options = [option for option in options if option[2:].partition("=")[0] != name]
            options.append(f"--{name}={value}" if value else f"--{name}")
        elif not re.fullmatch(f"{_IDLE}|{_IDLE_WITH_VALUE}", name) or _ASSEMBLER_ARITHMETIC.search(value):
            raise MachineError(
                f"mutkern compiles kernels with NVRTC, and cannot follow the compiler flag `{flag}`. "
                "Remove the flag for the audit"
            )
    return Flags(tuple(options), tuple(folders), tuple(headers))


def _parse(flags: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    """Yields each flag as it was written, its long name, and its value."""
    words = iter(filter(None, map(str.strip, flags)))
    for flag in words:
        joined = re.fullmatch(r"-([DUI])[ =]?(.+)", flag) or re.fullmatch(r"--?([^= ]*)[= ]?(.*)", flag)
        name, value = (joined[1], joined[2].strip()) if joined else ("", "")
        name = _LONG_NAMES.get(name, name)
        if not value and re.fullmatch(
            f"{_PASSED_WITH_VALUE}|{_IDLE_WITH_VALUE}|include-path|pre-include", name
        ):
            value = next(words, "")
            flag = f"{flag} {value}"
        yield flag, name, value
