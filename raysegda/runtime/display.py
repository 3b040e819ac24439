"""The progress of runs, on a terminal or in a log."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from raysegda.runs.directory import Progress

MAX_ROWS = 16
PLAIN_LINE_SECONDS = 30


@dataclass(frozen=True)
class Row:
    name: str
    total: int
    progress: Progress

    @property
    def status(self) -> str:
        return "running" if self.progress.status == "unfinished" else self.progress.status

    def figures(self) -> list[str]:
        """Step, rate, time left and mIoU."""
        now = self.progress
        rate = now.rate if self.status == "running" else None
        return [
            f"{now.steps}/{self.total}",
            f"{rate:.2f}/s" if rate else "",
            f"{timedelta(seconds=round((self.total - now.steps) / rate))} left" if rate else "",
            "" if now.miou is None else f"mIoU {now.miou:.1f}",
        ]


@contextmanager
def progress_display(console: Console) -> Iterator[Callable[[Sequence[Row]], None]]:
    """A live table on a terminal, and occasional lines in a log."""
    if not console.is_terminal:
        yield _PlainLines(console)
        return
    with Live(
        console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
    ) as live:
        yield lambda rows: live.update(standings_table(rows), refresh=True)


def standings_table(rows: Sequence[Row]) -> Table:
    """Running trials first, then the others by how far and how well they got."""
    ranked = sorted(
        rows, key=lambda r: (r.status != "running", -r.progress.steps, -(r.progress.miou or 0))
    )
    hidden = len(rows) - MAX_ROWS
    table = Table.grid(padding=(0, 1))
    table.caption = f"and {hidden} more" if hidden > 0 else None
    for row in ranked[:MAX_ROWS]:
        bar = ProgressBar(row.total, row.progress.steps, width=12)
        table.add_row(Text(row.name), row.status, bar, *row.figures())
    return table


class _PlainLines:
    def __init__(self, console: Console) -> None:
        self.console = console
        self.last: dict[str, tuple[str, float]] = {}

    def __call__(self, rows: Sequence[Row]) -> None:
        now = time.monotonic()
        for row in rows:
            status, when = self.last.get(row.name, ("pending", now))
            if status != row.status or (status == "running" and now - when > PLAIN_LINE_SECONDS):
                self.last[row.name] = row.status, now
                words = [row.name, row.status, *filter(None, row.figures())]
                self.console.print("  ".join(words), soft_wrap=True)
