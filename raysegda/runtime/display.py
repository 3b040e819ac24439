"""The progress of runs, as occasional lines. The command line swaps in a live table."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from rich.console import Console

    from raysegda.runs.directory import Progress

PLAIN_LINE_SECONDS = 30


class Row(NamedTuple):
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


Show = Callable[[Sequence[Row]], None]


@contextmanager
def plain_lines(console: Console) -> Iterator[Show]:
    last: dict[str, tuple[str, float]] = {}

    def show(rows: Sequence[Row]) -> None:
        now = time.monotonic()
        for row in rows:
            status, when = last.get(row.name, ("pending", now))
            if status != row.status or (status == "running" and now - when > PLAIN_LINE_SECONDS):
                last[row.name] = row.status, now
                words = [row.name, row.status, *filter(None, row.figures())]
                console.print("  ".join(words), soft_wrap=True)

    yield show


on_terminal: Callable[[Console], AbstractContextManager[Show]] = plain_lines
