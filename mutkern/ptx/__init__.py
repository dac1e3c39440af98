"""A parser for PTX, which both devices run, and the passes that transform it."""
