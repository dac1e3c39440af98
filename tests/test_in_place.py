"""The address checks of a kernel that runs on its caller's own memory, tried in the simulator."""

import numpy as np
import pytest
import torch

from mutkern.compile import nvrtc
from mutkern.device.base import SIMULATED_ARCH, UNLIMITED, DeviceError, Launch, Pointer, RunOptions, Trace
from mutkern.device.gpu.address_table import address_table
from mutkern.device.simulator import layout
from mutkern.device.simulator.decode import decode
from mutkern.device.simulator.machine import Simulator, compile_scheduler
from mutkern.ptx import instrument, syntax

POOL, TABLE = ((layout.FIRST_BUFFER + n) << layout.REGION_BITS for n in range(2))
PAGE = 2**21


@pytest.mark.parametrize(
    ("index", "is_legal"),
    [
        (0, True),
        (100, True),  # between two allocations in one page
        (-1, False),
        (192, False),
        (PAGE // 4, True),  # an allocation that crosses into the next page
        (PAGE // 4 + 64, False),
        (2**37, False),  # it shares its row of the table with a legal page
    ],
)
def test_only_mapped_memory_is_legal(index, is_legal):
    source = "__global__ void k(float* x, long long i) { x[0] = x[i] + 1; }"
    ptx = nvrtc.compile_unit(nvrtc.Unit("k.cu", source, "k", SIMULATED_ARCH, ())).ptx
    code = decode(instrument.instrument(syntax.parse(ptx), True, in_place=True).text)
    variables = np.array(code.symbols.module, np.uint8)
    start = code.symbols.addresses[instrument.CONTROL_SYMBOL] % (1 << layout.REGION_BITS)
    control = variables[start : start + instrument.CONTROL_SIZE]
    control[:] = np.frombuffer(instrument.pack_control(UNLIMITED, 0, [], TABLE), np.uint8)
    spans = [(0, 256), (512, 768)] if index < PAGE // 4 else [(0, PAGE + 256)]
    table = address_table(range(POOL + low, POOL + high) for low, high in spans)
    buffers = [torch.zeros(2 * PAGE, dtype=torch.uint8), torch.from_numpy(table).view(torch.uint8).flatten()]
    launch = Launch(
        (1, 1, 1), (1, 1, 1), 0, buffers, [Pointer(0, 0), index.to_bytes(8, "little", signed=True)]
    )
    compile_scheduler()
    Simulator(SIMULATED_ARCH)._run("k", code, variables, launch, RunOptions(), Trace())
    assert instrument.unpack_control(control.tobytes())[2] == (None if is_legal else instrument.BAD_ADDRESS)


def test_allocations_that_the_table_cannot_tell_apart_give_no_verdict():
    with pytest.raises(DeviceError, match="share a row"):
        address_table([range(PAGE, PAGE + 8), range(PAGE + 2**39, PAGE + 2**39 + 8)])
