"""Builds the smallest checker that detects the faults, and scores it on others."""
