"""Runs in the simulator what a GPU would be given, so that the instruments are tested without one."""

from dataclasses import replace

import numpy as np

from mutkern.device.base import GUARD_BYTES, KernelCrash, StepLimitReached
from mutkern.device.simulator import layout
from mutkern.device.simulator.decode import decode
from mutkern.device.simulator.machine import Simulator
from mutkern.ptx import addresses, instrument, syntax


class Caught(KernelCrash):
    """A crash that the instrumentation caught. A plain KernelCrash would have been a GPU exception."""


class InstrumentedSimulator(Simulator):
    def load(self, kernel):
        code = decode(instrument.instrument(syntax.parse(kernel.ptx), True).text)
        memory = np.array(code.symbols.module, np.uint8)
        start = code.symbols.addresses[instrument.CONTROL_SYMBOL] % (1 << layout.REGION_BITS)
        control = memory[start : start + instrument.CONTROL_SIZE]

        def run(launch, run_options, trace):
            # Regions lie a whole number of windows apart, as slots do, but start there instead of ending.
            size = 2 * GUARD_BYTES + max(buffer.numel() for buffer in launch.buffers)
            end = (layout.FIRST_BUFFER << layout.REGION_BITS) - GUARD_BYTES + size
            mapped = [size, *[0] * (2**layout.REGION_BITS // addresses.WINDOW_BYTES - 1)] * len(
                launch.buffers
            )
            arena = end - addresses.WINDOW_BYTES, mapped, len(mapped) > addresses.WINDOWS
            block = instrument.pack_control(run_options.step_limit, run_options.fill, [], *arena)
            control[:] = np.frombuffer(block, np.uint8)
            self._run(kernel.name, code, memory, launch, replace(run_options, step_limit=2**30), trace)
            _, hit_limit, crash = instrument.unpack_control(control.tobytes())
            if crash:
                raise Caught(crash)
            if hit_limit:
                raise StepLimitReached("the instruments gave up")

        return run

    def _map_scratch(self, regions, *rest):
        scratch = super()._map_scratch(regions, *rest)
        regions[layout.SHARED, layout.BEGIN] = 0  # the prologue fills the reserved part too
        return scratch

    def _run(self, name, code, memory, launch, *rest):
        # As the GPU does, it asks for all the shared memory that is allotted anyway.
        used = code.symbols.ends["shared"] + launch.shared
        super()._run(name, code, memory, replace(launch, shared=launch.shared + -used % 128), *rest)
