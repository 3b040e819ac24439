"""`evaluate` and `predict`."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from raysegda import api
from raysegda.cli.app import app
from raysegda.cli.options import Model, Out, read_overrides
from raysegda.cli.table import print_table
from raysegda.errors import InputError

if TYPE_CHECKING:
    from raysegda.api import Predictions
    from raysegda.config.inference import Inference
    from raysegda.data.metrics import Scores


Window = Annotated[
    str,
    typer.Option(metavar="SIZE", help="Sliding windows, such as 512 or 1024x512; or whole."),
]


Flip = Annotated[bool, typer.Option("--flip", help="Average with the mirror image.")]


Scales = Annotated[str, typer.Option(metavar="LIST", help="Average over scales: 0.75,1,1.25.")]


Precision = Annotated[str, typer.Option(metavar="FORMAT", help="bf16, fp16 or fp32.")]


Runtime = Annotated[
    str, typer.Option(metavar="NAME", help="For an exported file: onnxruntime or openvino.")
]


Bands = Annotated[
    str | None,
    typer.Option(metavar="LIST", help="The images' bands that stand for the model's: 4,3,2."),
]


Rescale = Annotated[
    bool, typer.Option("--rescale", help="Scale the images by their own statistics.")
]


Tile = Annotated[
    int | None,
    typer.Option(metavar="N", help="Segment larger images in blended windows of N pixels a side."),
]


@app.command()
def evaluate(
    model: Model,
    dataset: Annotated[str, typer.Argument(help="A prepared dataset with labels.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    plot: Annotated[
        str | None, typer.Option(metavar="FILE", help="Draw the confusion matrix there.")
    ] = None,
    per_image: Annotated[
        str | None, typer.Option(metavar="FILE.csv", help="Write each image's scores there.")
    ] = None,
    report: Annotated[
        str | None, typer.Option(metavar="FILE.html", help="Show the worst images there.")
    ] = None,
    window: Window = "auto",
    flip: Flip = False,
    scales: Scales = "1",
    precision: Precision = "auto",
    runtime: Runtime = "auto",
    bands: Bands = None,
    rescale: Rescale = False,
    tile: Tile = None,
) -> None:
    """Score a model: IoU, Dice, precision, recall and outlines, by class."""
    inference = read_inference(window, flip, scales, precision, runtime)
    scores = api.evaluate(
        model,
        dataset,
        inference,
        plot=plot,
        per_image=per_image,
        report=report,
        bands=_numbers(bands),
        rescale=rescale,
        tile=tile,
    )
    if as_json:
        typer.echo(json.dumps(asdict(scores)))
    else:
        print_scores(scores)


@app.command()
def predict(
    model: Model,
    images: Annotated[
        list[str], typer.Argument(help="Images, videos, folders or prepared datasets.")
    ],
    out: Out,
    overlays: Annotated[bool, typer.Option("--overlays", help="Add coloured pictures.")] = False,
    confidence: Annotated[
        bool, typer.Option("--confidence", help="Add maps of how sure the model is.")
    ] = False,
    values: Annotated[
        str | None,
        typer.Option(metavar="DATASET", help="Write that dataset's own mask values or colours."),
    ] = None,
    submission: Annotated[
        str | None,
        typer.Option(metavar="SERVER", help="Add the zip for cityscapes, darkzurich or acdc."),
    ] = None,
    window: Window = "auto",
    flip: Flip = False,
    scales: Scales = "1",
    precision: Precision = "auto",
    runtime: Runtime = "auto",
    bands: Bands = None,
    rescale: Rescale = False,
    tile: Tile = None,
) -> None:
    """Write a PNG or GeoTIFF of class indices for each image."""
    inference = read_inference(window, flip, scales, precision, runtime)
    done = api.predict(
        model,
        images,
        out,
        inference,
        overlays=overlays,
        confidence=confidence,
        values=values,
        submission=submission,
        bands=_numbers(bands),
        rescale=rescale,
        tile=tile,
    )
    print_predictions(done, out)


def _numbers(bands: str | None) -> list[int] | None:
    try:
        return None if bands is None else [int(band) for band in bands.strip("[]").split(",")]
    except ValueError:
        raise InputError(f"--bands is {bands}. Give numbers, as in --bands 4,3,2.") from None


def read_inference(
    window: str,
    flip: bool = False,
    scales: str = "1",
    precision: str = "auto",
    runtime: str = "auto",
) -> Inference:
    from raysegda.config.inference import Inference
    from raysegda.config.loading import build

    sides = f"[{window.replace('x', ',')}]" if "x" in window else window.replace("whole", "null")
    given = read_overrides([f"window={sides}", f"scales=[{scales}]"])
    return build(Inference, given | {"flip": flip, "precision": precision, "runtime": runtime})


def print_scores(result: Scores) -> None:
    from raysegda.inference.score_table import sentences, table

    print_table(table(result))
    print(*sentences(result), sep="\n")


def print_predictions(done: Predictions, out: str) -> None:
    print(f"Wrote {len(done.masks):,} masks to {out}, with their classes in legend.csv")
    for video in done.videos:
        print(f"Wrote {video}")
    if archive := done.submission:
        print(
            f"Wrote and checked {archive.path}: a valid mask for each of {archive.count:,} images."
        )
        print(*archive.obstacles or ["That is the server's full count."], sep="\n")
