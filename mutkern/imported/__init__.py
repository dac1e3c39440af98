"""Imports the problems and solutions of other benchmarks, by converting them to a corpus in the cache."""
