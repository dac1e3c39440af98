"""What differs if a library is built by nvcc: its build, its baseline, and the compiling of its mutants."""
