"""`prepare`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

import typer

from raysegda import api
from raysegda.cli.app import app
from raysegda.cli.table import print_table

if TYPE_CHECKING:
    from raysegda.data.dataset import Dataset


def _where(what: str) -> Any:
    return typer.Option(metavar="WHERE", help=f"{what}: a folder or a quoted glob, inside SRC.")


@app.command()
def prepare(
    kind: Annotated[
        str,
        typer.Argument(help="folder, cityscapes, gta, synthia, darkzurich, acdc, bdd or cdriving."),
    ],
    src: Annotated[
        str, typer.Argument(help="The folder of images and labels, or a benchmark's download.")
    ],
    out: Annotated[str, typer.Argument(help="The directory or URI for the shards.")],
    classes: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="A line per class, as NAME or NAME = VALUES. By default, the folder's own list.",
        ),
    ] = None,
    images: Annotated[str | None, _where("The images")] = None,
    labels: Annotated[str | None, _where("The masks or annotation files")] = None,
    valid: Annotated[str | None, _where("Masks that are black where labels do not count")] = None,
    threshold: Annotated[
        int | None,
        typer.Option(metavar="N", help="With two classes, greys from N up are the brighter one."),
    ] = None,
    unlabelled: Annotated[
        bool, typer.Option("--unlabelled", help="Take only the images, and read no labels.")
    ] = False,
    nodata: Annotated[
        float | None,
        typer.Option(metavar="VALUE", help="A value that means no data in the images."),
    ] = None,
    tile: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Cut larger images into tiles of N pixels a side. 0: never."
        ),
    ] = None,
) -> None:
    """Turn a dataset into Parquet shards. The same command continues it."""
    datasets = api.prepare(
        kind,
        src,
        out,
        classes,
        images=images,
        labels=labels,
        valid=valid,
        threshold=threshold,
        unlabelled=unlabelled,
        nodata=nodata,
        tile=tile,
    )
    for dataset in datasets.values():
        print_dataset(dataset)


def print_dataset(prepared: Dataset) -> None:
    from raysegda.data.overview import overview
    from raysegda.data.preparation import CONTACT_SHEET

    found = overview(prepared)
    print(*found.lines, f"Look at {prepared.location}/{CONTACT_SHEET}", sep="\n")
    if found.shares:
        shares = [(name, f"{share:.2%}") for name, share in found.shares.items()]
        print_table([("class", "share of labelled pixels"), *shares])
