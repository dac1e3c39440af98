"""Runs a checker on originals, faults and controls."""
