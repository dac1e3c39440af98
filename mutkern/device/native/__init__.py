"""Answers the calls of CUDA that come from a built project's own binaries, through nvcc/hook.c."""
