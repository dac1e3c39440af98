"""Names the source lines at which a program strays, races, crashes or hangs on one input."""

import contextlib
import linecache
import posixpath
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import triton as triton_package

from mutkern import cache
from mutkern.compile import nvrtc, triton
from mutkern.compile.kernel import NO_ATTRIBUTES, Attributes, Dim3
from mutkern.corpus.program import Program
from mutkern.device.base import SIMULATED_ARCH, KernelHang
from mutkern.device.runner import Runner
from mutkern.device.simulator.detecting import DetectingSimulator, Finding
from mutkern.device.source_lines import find_line
from mutkern.model import DefectKind
from mutkern.ptx.lines import Frames

_MOST_DEFECTS = 4


@dataclass(frozen=True)
class Defect:
    """One place at which a kernel misbehaves."""

    kind: DefectKind
    file: str  # an absolute path
    line: int
    text: str
    detail: str
    other_line: int | None = None  # of the other access of a race, if that is in the same file


def locate(program: Program, call: Callable[[Runner], object]) -> list[Defect]:
    """Returns the first few defects that the simulator sees while `call` uses a runner of the program.

    `call` may raise. Code that the simulator cannot run, or that is too large for it, adds no defects.
    """
    runner = _LocatingRunner(program)
    with contextlib.suppress(Exception, KernelHang):
        call(runner)
    distinct: dict[object, Defect] = {}
    for finding, unit in dict.fromkeys(runner.findings):
        if len(distinct) < _MOST_DEFECTS and (defect := _defect(program, finding, unit)):
            distinct.setdefault(
                (defect.kind, defect.file, frozenset((defect.line, defect.other_line))), defect
            )
    return list(distinct.values())


class _LocatingRunner(Runner):
    """Compiles with line information, and notes the CUDA source of each finding."""

    def __init__(self, program: Program) -> None:
        self._simulator, self._units = DetectingSimulator(SIMULATED_ARCH), dict[int, nvrtc.Unit]()
        super().__init__(program, self._simulator)

    @property
    def findings(self) -> list[tuple[Finding, nvrtc.Unit | None]]:
        return [(finding, self._units.get(i)) for i, finding in enumerate(self._simulator.findings)]

    def routing_triton(self) -> contextlib.AbstractContextManager[None]:
        device, folder = self.device, str(self.program.folder.resolve())
        lines_of = cache.digest(cache.code_version("ptx"), folder, self.program.sources)
        return triton.routed(device.arch, device.shared_limit, self._launch_triton, lines_of=lines_of)

    def launch_cuda(
        self,
        unit: nvrtc.Unit,
        grid: Dim3,
        block: Dim3,
        shared: int,
        args: Sequence[Any],
        attributes: Attributes = NO_ATTRIBUTES,
    ) -> None:
        before = len(self._simulator.findings)
        try:
            with_lines = replace(unit, options=(*unit.options, nvrtc.WITH_LINES))
            super().launch_cuda(with_lines, grid, block, shared, args, attributes)
        finally:
            self._units |= dict.fromkeys(range(before, len(self._simulator.findings)), unit)


def _defect(program: Program, finding: Finding, unit: nvrtc.Unit | None) -> Defect | None:
    place, other = (_place(program, frames, unit) for frames in (finding.frames, finding.other_frames))
    if place is None:
        return None
    path, line = place
    lines = program.library[path].split("\n") if path in program.library else linecache.getlines(str(path))
    text = "".join(lines[line - 1 : line]).strip()
    other_line = other[1] if other and other[0] == path else None
    return Defect(finding.kind, str(path), line, text, finding.detail, other_line)


def _place(program: Program, frames: Frames, unit: nvrtc.Unit | None) -> tuple[Path, int] | None:
    """The innermost frame that is in the user's code."""
    for file, line in frames:
        if unit is None:
            if not (path := Path(file).resolve()).is_relative_to(
                Path(triton_package.__file__).resolve().parent
            ):
                return path, line
            continue
        for name, text in ((unit.file, unit.source), *unit.headers):
            if file.endswith("/" + posixpath.normpath(name).lstrip("./")):
                if program.library.get(path := (program.folder / name).resolve()) == text:
                    return path, line
                if found := find_line(text, line, program.library):
                    return found
    return None
