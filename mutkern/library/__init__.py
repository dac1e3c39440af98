"""Audits a library's own tests: its files are mutated as they are imported, and the tests are the checker."""
