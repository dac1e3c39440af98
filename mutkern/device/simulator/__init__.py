"""Runs PTX on the CPU, a warp at a time.

`decode` turns a kernel into a table with a row for each instruction. `scheduler` walks the table:
it owns branches, barriers and the order of warps. Every other instruction is a call to a handler,
which `instructions/` defines in terms of `lanes` and `handlers` compiles on first use.
"""
