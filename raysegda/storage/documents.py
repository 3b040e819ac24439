"""Pieces of the CSV files and HTML pages that people open."""

import base64
import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any


def as_csv(rows: Iterable[Sequence[Any]]) -> str:
    def inert(cell: Any) -> Any:
        # Spreadsheets run text that begins with one of these as a formula.
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell

    csv.writer(text := io.StringIO()).writerows([inert(cell) for cell in row] for row in rows)
    return text.getvalue()


def data_uri(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
