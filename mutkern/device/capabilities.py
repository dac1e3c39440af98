"""The compute capabilities that the simulator can report. Its kernels are always compiled for sm_89."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    """The limits of a GPU that depend on its compute capability."""

    shared_bytes: int  # of a block
    resident_threads: int  # of a multiprocessor


CAPABILITIES = {
    80: Limits(163 * 1024, 2048),
    86: Limits(99 * 1024, 1536),
    89: Limits(99 * 1024, 1536),
    90: Limits(227 * 1024, 2048),
    100: Limits(227 * 1024, 2048),
    120: Limits(99 * 1024, 1536),
}
# The values of --device that choose one.
SIMULATORS = {f"cpu:sm_{capability}": capability for capability in CAPABILITIES}
