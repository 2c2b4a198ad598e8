"""The terminal: colour and progress there, and plain lines in a pipe."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..report.text import printable

_REDRAW_SECONDS = 0.1
_QUIET_SECONDS = 5  # A shorter run needs no sign of life.


def make_console() -> Console:
    """A console that never reads markup in what it prints, and never folds a line in a pipe."""
    width = None if sys.stdout.isatty() else 10_000
    return Console(markup=False, highlight=False, emoji=False, width=width)


def say(console: Console, text: str, style: str | None = None) -> None:
    """Print one line, which may hold names from a model."""
    console.print(Text(printable(text), style or ""), soft_wrap=True)


def print_table(
    console: Console, heads: Sequence[str], rows: Sequence[Sequence[str]], right: Sequence[int] = ()
) -> None:
    """Print aligned columns. `right` holds the positions of the columns of numbers."""
    table = Table(box=None, padding=(0, 0, 0, 2), header_style="dim", show_header=any(heads))
    for index, head in enumerate(heads):
        table.add_column(head, justify="right" if index in right else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    if console.is_terminal:
        console.print(table)
        return
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


class _StepLog:
    """A line on standard error for each step, once the run has lasted a while."""

    def __init__(self) -> None:
        self._start, self._lock = time.monotonic(), threading.Lock()
        self._step = self._told = ""
        # One step can take minutes, and may have begun while the log was still quiet.
        self._timer = threading.Timer(_QUIET_SECONDS, self._tell)

    def __enter__(self) -> _StepLog:
        self._timer.start()
        return self

    def __exit__(self, *failure: object) -> None:
        self._timer.cancel()

    def note(self, step: str, fraction: float | None) -> None:
        self._step = step
        if time.monotonic() - self._start >= _QUIET_SECONDS:
            self._tell()

    def _tell(self) -> None:
        with self._lock, suppress(OSError):  # Nobody may be listening any more.
            if (step := self._step) != self._told:
                self._told = step
                seconds = time.monotonic() - self._start
                print(f"[{seconds:4.0f} s] {printable(step)}", file=sys.stderr, flush=True)


@contextmanager
def watching() -> Iterator[Callable[[str, float | None], None]]:
    """A progress callback that draws a bar on a terminal, and writes plain lines elsewhere."""
    if not sys.stderr.isatty():
        with _StepLog() as log:
            yield log.note
        return
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    text = TextColumn("{task.description}", markup=False)
    columns = (SpinnerColumn(), text, BarColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task, shown, due = bar.add_task("Starting", total=1), "", 0.0

        def update(step: str, fraction: float | None) -> None:
            nonlocal shown, due
            if step != shown or time.monotonic() > due:
                shown, due = step, time.monotonic() + _REDRAW_SECONDS
                bar.tasks[0].total = None if fraction is None else 1
                bar.update(task, description=printable(step), completed=fraction or 0)

        yield update
