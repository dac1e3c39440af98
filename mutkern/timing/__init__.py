"""Kernels whose cost is known, and the experiments that hand them to a timer. This runs in a worker."""
