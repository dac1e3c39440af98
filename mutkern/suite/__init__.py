"""Builds a checker with the fewest inputs that detect a problem's faults, and scores it on other faults."""
