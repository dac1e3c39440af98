"""Runs a kernel that calls `mutkern.launch`. Stored reproducers import `load` by this name."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from mutkern.device import choose, open_device
from mutkern.device.base import RunOptions
from mutkern.device.interop.intercept import load_external
from mutkern.device.runner import Runner
from mutkern.verification.intake import read_with_helpers


def load(path: Path) -> Callable[..., Any]:
    """The file's `kernel`, on the GPU or else in the simulator. Memory that is not its own holds NaN."""
    runner = Runner(read_with_helpers(path), open_device(choose("auto")))
    with runner.routing(RunOptions()):
        function = load_external(runner.program, runner, keeps_addresses=True)

    def kernel(*args: Any, **keywords: Any) -> Any:
        with runner.routing(RunOptions(sanitize=True)):
            return function(*args, **keywords)

    return kernel
