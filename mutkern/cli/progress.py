"""A bar for each stage on a terminal, and a line for each in a log. Both go to standard error."""

import contextlib
import time
from collections.abc import Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from mutkern.files import Json
from mutkern.report import screen
from mutkern.report.reading import read_report

_WORTH_A_LINE = 5.0


class Display:
    """It is called with the progress of a stage. With a time limit, it also shows the table so far."""

    def __init__(self, console: Console, within: float | None) -> None:
        columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
        self._console = console
        self._bars = Progress(TextColumn("{task.description}", markup=False), *columns, console=console)
        self._task, self._started = self._bars.add_task("Starting", total=None), time.monotonic()
        self._deadline = None if within is None else self._started + within
        self._seen, self._table = set[str](), ""

    def __call__(self, stage: str, done: int, total: int) -> None:
        if done == 0:
            self._started = time.monotonic()
            self._bars.reset(self._task, total=total, description=stage)
        self._bars.update(self._task, completed=done)
        seconds = time.monotonic() - self._started
        # A suite goes through some stages hundreds of times.
        is_news = stage not in self._seen or seconds > _WORTH_A_LINE
        if done == total and not self._console.is_terminal and is_news:
            self._seen.add(stage)
            self._console.out(f"{stage}: {seconds:.1f} s", highlight=False)

    def show(self, report: Json) -> None:
        self._table = screen.rates_so_far(read_report(report))

    def __rich__(self) -> Group:
        lines = [self._table] * bool(self._table)
        if self._deadline is not None:
            lines.append(f"{max(self._deadline - time.monotonic(), 0):.0f} s left")
        return Group(*map(Text, lines), self._bars)


@contextlib.contextmanager
def progress_display(within: float | None = None) -> Iterator[Display]:
    display = Display(console := Console(stderr=True), within)
    with Live(display, console=console, transient=True) if console.is_terminal else contextlib.nullcontext():
        yield display
