"""Sorts mutants into faults and the rest. Nothing here depends on a checker."""
