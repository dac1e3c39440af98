"""Finds a library's witnesses by varying its tests, and writes the patch that adds them.

A variation is an edit of a test's source. So the witness, its remedy and the patch are the same thing.
"""
