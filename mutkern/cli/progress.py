"""A bar for each stage on a terminal, and a line for each in a log. Both go to standard error."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_WORTH_A_LINE = 5.0


@contextlib.contextmanager
def progress_display() -> Iterator[Callable[[str, int, int], None]]:
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
    )
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bars:
        task, started = bars.add_task("Starting", total=None), time.monotonic()
        seen: set[str] = set()

        def update(stage: str, done: int, total: int) -> None:
            nonlocal started
            if done == 0:
                started = time.monotonic()
                bars.reset(task, total=total, description=stage)
            bars.update(task, completed=done)
            seconds = time.monotonic() - started
            # A suite goes through some stages hundreds of times.
            if done == total and not console.is_terminal and (stage not in seen or seconds > _WORTH_A_LINE):
                seen.add(stage)
                console.out(f"{stage}: {seconds:.1f} s", highlight=False)

        yield update
