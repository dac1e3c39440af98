"""Runs PTX on the CPU, one warp at a time.

`decode` turns a kernel into a table with one row for each instruction. `scheduler` and `warps` walk the
table, and handle branches, barriers and the order of warps. Every other instruction is a call to a handler.
The modules in `instructions/` define the handlers with the vector operations of `lanes`, and `handlers`
compiles each to machine code on first use.
"""
