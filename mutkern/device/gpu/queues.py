"""Chooses how many hardware queues a worker's CUDA context gets.

The driver creates one context at a time, and a new one is needed after each GPU exception and for each run of
a library's tests. A context with one queue starts faster (docs/devices.md has the figure). But streams that
share a queue run in order, which hides their races.
"""

import os
from collections.abc import Sequence
from typing import Any

from mutkern.corpus.program import Program
from mutkern.workers.pool import Environment

_VARIABLE = "CUDA_DEVICE_MAX_CONNECTIONS"  # a value that the user has set is kept
_DEFAULT_QUEUES, _ANY_QUEUES = Environment({(_VARIABLE, "8")}), Environment()


def use_one_queue() -> None:
    """Makes one hardware queue the default of this process. Call it before CUDA starts."""
    os.environ.setdefault(_VARIABLE, "1")


def queues_for(arguments: Sequence[Any]) -> Environment:
    """The environment for a job with these arguments.

    It asks for CUDA's usual 8 queues if an argument is a program that uses streams, or has one as its
    `program`.
    """
    programs = (getattr(argument, "program", argument) for argument in arguments)
    is_needed = any(isinstance(program, Program) and program.uses_streams for program in programs)
    return _DEFAULT_QUEUES if is_needed and _VARIABLE not in os.environ else _ANY_QUEUES
