"""The back end for a real GPU. It uses the CUDA driver API."""
