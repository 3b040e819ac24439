"""The live table of runs on a terminal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from raysegda.runtime.display import Row, Show

if TYPE_CHECKING:
    from rich.console import Console

MAX_ROWS = 16


@contextmanager
def live_table(console: Console) -> Iterator[Show]:
    """Running trials first, then the others by how far and how well they got."""
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    def show(rows: Sequence[Row]) -> None:
        ranked = sorted(
            rows, key=lambda r: (r.status != "running", -r.progress.steps, -(r.progress.miou or 0))
        )
        hidden = len(rows) - MAX_ROWS
        table = Table.grid(padding=(0, 1))
        table.caption = f"and {hidden} more" if hidden > 0 else None
        for row in ranked[:MAX_ROWS]:
            bar = ProgressBar(row.total, row.progress.steps, width=12)
            table.add_row(Text(row.name), row.status, bar, *row.figures())
        live.update(table, refresh=True)

    with Live(
        console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
    ) as live:
        yield show
