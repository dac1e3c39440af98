"""Errors that the user can fix. The command line prints them without a traceback."""

import errno
import re
import traceback
from pathlib import Path


class MutkernError(Exception):
    """The usage or an input is wrong. The message names the file and the cause."""

    exit_code = 2


class BaselineError(MutkernError):
    """The checker rejects every correct implementation, or never calls the kernel."""

    exit_code = 3


class MachineError(MutkernError):
    """The disk or a compiler failed. This is never a verdict on the kernel that was running."""


class IncompleteError(MutkernError):
    """Something could not be judged, and the work cannot continue without it."""

    exit_code = 4


class Halted(MachineError, IncompleteError):
    """The disk is full, or the GPU is no longer available. The run can be resumed after that is fixed."""


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def describe(error: BaseException, path: Path | None = None) -> str:
    """Describes an exception from the user's code in one line, starting with its place in `path`."""
    if isinstance(error, SyntaxError):
        return f"{error.filename or path}:{error.lineno or 1}: syntax error: {error.msg}"
    # An object's address differs in each process, and would make two reports of one audit differ.
    message = " ".join(re.sub(r" at 0x[0-9a-f]+>", ">", str(error)[:4000]).split())[:400]
    if not isinstance(error, MutkernError):
        message = f"{type(error).__name__}: {message}" if message else type(error).__name__
    if path is None:
        return message
    frames = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if frame.f_code.co_filename == str(path)]
    return f"{path}:{lines[-1]}: {message}" if lines else f"{path}: {message}"
