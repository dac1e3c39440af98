"""Kernels of known cost as the subject, for auditing timers."""
