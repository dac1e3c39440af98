"""A simulator that also tells which instructions stray, race, crash or hang."""

import ctypes
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from mutkern import cache
from mutkern.compile.kernel import Kernel
from mutkern.device.base import Launch, LoadedKernel, Pointer, RunOptions, TooLarge, Trace, round_up
from mutkern.device.simulator import access_log, jit, layout, logged_ptx, races
from mutkern.device.simulator.decode import Decoded
from mutkern.device.simulator.machine import Simulator
from mutkern.model import DefectKind
from mutkern.ptx.lines import Frames

# The records of all launches together. Past the first limit, they go on only so that a hang can be placed.
_MAX_ANALYSED, _MAX_RECORDS = 2**26, 2**29
# The limits of one launch. A buffer that needs more cells is not checked for races.
_MAX_STEPS, _MAX_CELLS, _MAX_RACES = 2**28, 2**22, 64
_FAR_BYTES = 2**32  # from a buffer, where an address says nothing about which one was meant
_ENDINGS = {
    layout.ILLEGAL_ADDRESS: (DefectKind.CRASH, "it uses an illegal address"),
    layout.MISALIGNED: (DefectKind.CRASH, "it uses a misaligned address"),
    layout.TRAPPED: (DefectKind.CRASH, "it traps, or an assertion fails"),
    layout.ILLEGAL_INSTRUCTION: (DefectKind.CRASH, "it runs an illegal instruction"),
    layout.BARRIER_DEADLOCK: (DefectKind.HANG, "too few warps arrive at this barrier"),
    layout.DEADLOCK: (DefectKind.HANG, "the lanes of a warp wait for each other in different places"),
    layout.STEP_LIMIT: (DefectKind.HANG, "a loop around this line does not end"),
}
_VERBS = {races.READ: "reads", races.UPDATE: "atomically updates", races.COPY: "copies to"}
_RIVALS = {
    races.SAME_THREAD: ("the same thread", "wait for the copy"),
    races.SAME_WARP: ("another lane of the warp", "barrier or __syncwarp"),
    races.SAME_BLOCK: ("another warp", "barrier"),
    races.OTHER_BLOCK: ("another block", "fence and atomic operation"),
}


@dataclass(frozen=True)
class Finding:
    """A defect in a compiled kernel. A race has the frames of two instructions."""

    kind: DefectKind
    detail: str
    frames: Frames
    other_frames: Frames = ()


class DetectingSimulator(Simulator):
    """Adds to `findings` with each launch, the likeliest causes first. Kernels need line information."""

    def __init__(self, arch: int) -> None:
        super().__init__(arch)
        self.findings: list[Finding] = []
        self._records = 0

    def load(self, kernel: Kernel) -> LoadedKernel:
        is_triton = any(parameter.position for parameter in kernel.parameters)
        logged = Kernel(kernel.name, logged_ptx.with_logging(kernel.ptx, is_triton), kernel.parameters)
        run = super().load(logged)

        def run_and_detect(launch: Launch, run_options: RunOptions, trace: Trace) -> None:
            if math.prod(launch.grid) > races.MAX_BLOCKS:
                raise TooLarge(f"{kernel.name} has too many blocks for the race detector")
            self._current, self._step_limit = (kernel, launch, is_triton), run_options.step_limit
            run(launch, run_options, trace)

        return run_and_detect

    def _limits(self, run_options: RunOptions, warps: int) -> tuple[int, float]:
        return min(run_options.step_limit, _MAX_STEPS), float(_MAX_STEPS)

    def _run_grid(self, code: Decoded, registers: Any, regions: Any, *rest: Any) -> tuple[int, int, int]:
        kernel, launch, is_triton = self._current
        state = _new_state(code, registers, regions, math.prod(launch.grid), is_triton)
        log = np.zeros((access_log.CAPACITY + 1, access_log.COLUMNS), np.int64)
        header, errors = log[-1], list[BaseException]()

        def flush() -> bool:
            try:
                count, header[access_log.COUNT] = int(header[access_log.COUNT]), 0
                if self._records < _MAX_ANALYSED:
                    races.analyse(state, log, count, self._records + 1)
                self._records += count
            except BaseException as error:  # an interrupt cannot pass through machine code
                errors.append(error)
            return bool(errors) or self._records > _MAX_RECORDS

        if not races.analyse.signatures:
            with cache.checked_folder(jit.CACHE_FOLDER):  # Numba may use its folder only here
                races.analyse(state, log, 0, 0)
        callback = ctypes.CFUNCTYPE(ctypes.c_int)(flush)
        header[access_log.FLUSH] = ctypes.cast(callback, ctypes.c_void_p).value
        regions[0, layout.ACCESS_LOG] = log.ctypes.data
        status, row, steps = super()._run_grid(code, registers, regions, *rest)
        flush()
        if errors:
            raise errors[0]
        row = min(row, len(code.frames) - 1)
        self.findings += _findings(state, code, kernel, launch)
        if status == layout.STEP_LIMIT and self._step_limit > _MAX_STEPS:
            return layout.TOO_LONG, row, steps
        has_strayed = status == layout.ILLEGAL_ADDRESS and state.strays[row].any()
        if status in _ENDINGS and not has_strayed:
            self.findings.append(Finding(*_ENDINGS[status], code.frames[row]))
        return status, row, steps


def _new_state(code: Decoded, registers: Any, regions: Any, blocks: int, is_triton: bool) -> races.State:
    rows, unit = logged_ptx.describe_rows(code.statements)
    resident, warps = registers.shape[:2]
    overruns = np.zeros(round_up(int(regions[layout.SHARED, layout.END]), 4), np.int64)
    for start, end in _gaps(code):
        overruns[start:end] = np.minimum(np.arange(1, end - start + 1), np.arange(end - start, 0, -1))
    first_cells, cells = np.full(layout.MAX_REGIONS, -1), 0
    sizes = {region: int(end) for region, end in enumerate(regions[:, layout.END]) if region >= layout.MODULE}
    # Triton's shared memory is the compiler's. It lets lanes store sums there that differ in their rounding.
    if not is_triton:
        first_cells[layout.SHARED], cells = 0, resident * len(overruns) // unit
    for region, size in sorted(sizes.items(), key=lambda item: item[1]):
        if size and cells + size // unit < _MAX_CELLS:
            first_cells[region], cells = cells, cells + size // unit + 1
    return races.State(
        rows,
        regions,
        first_cells,
        np.zeros((cells, *races.CELL_SHAPE), np.int32),
        overruns,
        np.zeros((blocks, races.GROUP_COLUMNS), np.int64),
        np.zeros((resident * warps, races.GROUP_COLUMNS), np.int64),
        np.zeros((resident * warps * 32, races.THREAD_COLUMNS), np.int64),
        np.zeros((len(rows), 2, races.STRAY_COLUMNS), np.int64),
        np.zeros((_MAX_RACES, races.RACE_COLUMNS), np.int64),
        unit,
        warps,
        code.table.ctypes.data + 8 * layout.OPERANDS,
        code.table.strides[0],
        registers.ctypes.data,
        code.register_bytes,
        is_triton,
    )


def _gaps(code: Decoded) -> list[tuple[int, int]]:
    return [(start, end) for name, start, end in code.symbols.shared if name.startswith(logged_ptx.GAP)]


def _findings(state: races.State, code: Decoded, kernel: Kernel, launch: Launch) -> list[Finding]:
    """In the order in which they happened. A race within a warp seldom shows on a GPU, so those come last."""
    ranked = []
    for row, writes in np.argwhere(state.strays[:, :, races.STRAY_TIME]).tolist():
        time, region, offset, width = state.strays[row, writes, : races.STRAY_WIDTH + 1].tolist()
        kind, verb = (DefectKind.STRAY_WRITE, "writes") if writes else (DefectKind.STRAY_READ, "reads")
        place = _stray_place(state.regions[region], region, offset, width, code, kernel, launch)
        ranked.append(((False, time), Finding(kind, f"it {verb} {place}", code.frames[row])))
    for time, earlier, later, distance, is_shared in state.races[
        state.races[:, races.RACE_TIME] > 0
    ].tolist():
        own, other = (earlier, later) if earlier & 7 == races.READ else (later, earlier)
        (rival, order), space = _RIVALS[distance], "shared" if is_shared else "global"
        verb, other_verb = (_VERBS.get(what & 7, "writes") for what in (own, other))
        detail = f"it {verb} {space} memory that {rival} {other_verb}, with no {order} in between"
        finding = Finding(DefectKind.RACE, detail, code.frames[own >> 3], code.frames[other >> 3])
        ranked.append(((distance == races.SAME_WARP, time), finding))
    return [finding for _, finding in sorted(ranked, key=lambda pair: pair[0])]


def _stray_place(
    bounds: Any, region: int, offset: int, width: int, code: Decoded, kernel: Kernel, launch: Launch
) -> str:
    spans = [(int(bounds[layout.BEGIN]), int(bounds[layout.END]))]
    names = {layout.LOCAL: "its local arrays", layout.PARAMETERS: "its parameters"}
    name = names.get(region, "its __device__ and __constant__ variables")
    if region == layout.SHARED:
        arrays = [(start, end) for n, start, end in code.symbols.shared if not n.startswith(logged_ptx.GAP)]
        spans = [(start, end if end > start else spans[0][1]) for start, end in arrays] or spans
        offset = (offset + 2**31) % 2**32 - 2**31
    elif not bounds[layout.HOST] or abs(offset) > _FAR_BYTES:
        return "through a null pointer" if region == 0 and abs(offset) < 2**20 else "far from every tensor"
    start, end = min(spans, key=lambda span: max(span[0] - offset, offset + width - span[1]))
    if region == layout.SHARED:
        name = f"a shared array of {end - start} bytes"
    elif region >= layout.FIRST_BUFFER:
        name = _argument(kernel, launch, region - layout.FIRST_BUFFER, is_last=offset >= start)
    distance, side = (
        (start - offset, "before the start") if offset < start else (offset + width - end, "past the end")
    )
    return f"{distance} {'byte' if distance == 1 else 'bytes'} {side} of {name}"


def _argument(kernel: Kernel, launch: Launch, buffer: int, is_last: bool) -> str:
    """Of the arguments that are views of one buffer, the one that starts first or last."""
    pairs = enumerate(zip(kernel.parameters, launch.arguments, strict=True), 1)
    views = [
        (a.offset, p.position or n) for n, (p, a) in pairs if isinstance(a, Pointer) and a.buffer == buffer
    ]
    return f"argument {(max if is_last else min)(views)[1]}"
