"""`prepare`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from raysegda import api
from raysegda.cli.app import app
from raysegda.cli.table import print_table

if TYPE_CHECKING:
    from raysegda.data.dataset import Dataset


@app.command()
def prepare(
    kind: Annotated[
        str,
        typer.Argument(help="folder, cityscapes, gta, synthia, darkzurich, acdc, bdd or cdriving."),
    ],
    src: Annotated[
        str, typer.Argument(help="Holds images/ and perhaps labels/, or a benchmark's download.")
    ],
    out: Annotated[str, typer.Argument(help="The directory or URI for the shards.")],
    classes: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="For folder: a line per class, as NAME or NAME = VALUES."
        ),
    ] = None,
) -> None:
    """Turn a dataset into Parquet shards. The same command continues it."""
    for dataset in api.prepare(kind, src, out, classes).values():
        print_dataset(dataset)


def print_dataset(prepared: Dataset) -> None:
    from raysegda.data.overview import overview
    from raysegda.data.preparation import CONTACT_SHEET

    found = overview(prepared)
    print(*found.lines, f"Look at {prepared.location}/{CONTACT_SHEET}", sep="\n")
    if found.shares:
        shares = [(name, f"{share:.2%}") for name, share in found.shares.items()]
        print_table([("class", "share of labelled pixels"), *shares])
