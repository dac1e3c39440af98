"""Judges a user's own kernel, the candidate, with the judge and the search that mutants get."""
