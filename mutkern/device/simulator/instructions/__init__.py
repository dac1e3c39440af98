"""The meaning of each instruction, a module for each group."""

from mutkern.device.simulator.instructions import (
    atomic,
    bitwise,
    compare,
    convert,
    floating,
    integer,
    matrix,
    memory,
    warp,
)

__all__ = ["atomic", "bitwise", "compare", "convert", "floating", "integer", "matrix", "memory", "warp"]
