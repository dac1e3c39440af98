"""The conformance sweep: the functions that Triton and CUDA offer to a kernel, in each type.

A form is one function with one choice of types. `python -m sweep`, run in tests/, records and compares them.
"""
