"""Lets a checker of KernelBench problems change the parameters that start as a constant."""

from contextlib import AbstractContextManager

from mutkern.corpus import parameters


def other_parameters(kind: str = "shifted") -> AbstractContextManager[None]:
    """A context in which the kernel and the reference both have "shifted" or "signed" parameters."""
    if kind not in parameters.KINDS:
        raise ValueError(f"kind must be {' or '.join(parameters.KINDS)}, not {kind!r}")
    return parameters.using(kind)
