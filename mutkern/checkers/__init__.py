"""The kinds of checker: a Python function, a pytest run and a command. Each is one module."""
