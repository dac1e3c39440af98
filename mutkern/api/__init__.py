"""Everything that the command line does, as functions that return the data it prints. See docs/report.md.

They import the stages themselves, after starting the workers, so that both processes load torch at once.
"""
