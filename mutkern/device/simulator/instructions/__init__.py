"""The meaning of each instruction, a module for each group."""

from mutkern.device.simulator.instructions import bitwise, compare, convert, floating, integer, memory, warp

__all__ = ["bitwise", "compare", "convert", "floating", "integer", "memory", "warp"]
