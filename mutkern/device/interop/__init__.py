"""Runs external code, such as a library or a benchmark's solution, which was not written for mutkern."""
