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


@app.command()
def evaluate(
    model: Model,
    dataset: Annotated[str, typer.Argument(help="A prepared dataset with labels.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    plot: Annotated[
        str | None, typer.Option(metavar="FILE", help="Draw the confusion matrix there.")
    ] = None,
    window: Window = "auto",
    flip: Flip = False,
    scales: Scales = "1",
    precision: Precision = "auto",
) -> None:
    """Score a model: IoU by class and mIoU, at native resolution."""
    scores = api.evaluate(model, dataset, _inference(window, flip, scales, precision), plot=plot)
    if as_json:
        typer.echo(json.dumps(asdict(scores)))
    else:
        print_scores(scores)


@app.command()
def predict(
    model: Model,
    images: Annotated[list[str], typer.Argument(help="Images, folders or prepared datasets.")],
    out: Out,
    overlays: Annotated[bool, typer.Option("--overlays", help="Add coloured pictures.")] = False,
    submission: Annotated[
        str | None,
        typer.Option(metavar="SERVER", help="Add the zip for cityscapes, darkzurich or acdc."),
    ] = None,
    window: Window = "auto",
    flip: Flip = False,
    scales: Scales = "1",
    precision: Precision = "auto",
) -> None:
    """Write a PNG of class indices for each image."""
    inference = _inference(window, flip, scales, precision)
    done = api.predict(model, images, out, inference, overlays=overlays, submission=submission)
    print_predictions(done, out)


def _inference(window: str, flip: bool, scales: str, precision: str) -> Inference:
    from raysegda.config.inference import Inference
    from raysegda.config.loading import build

    sides = f"[{window.replace('x', ',')}]" if "x" in window else window.replace("whole", "null")
    given = read_overrides([f"window={sides}", f"scales=[{scales}]"])
    return build(Inference, given | {"flip": flip, "precision": precision})


def print_scores(result: Scores) -> None:
    columns = {"IoU": result, **result.conditions}
    rows = [
        (name, *(_score(column.iou[name]) for column in columns.values())) for name in result.iou
    ]
    rows.append(("mIoU", *(_score(column.miou) for column in columns.values())))
    rows.append(("images", *(str(column.count) for column in columns.values())))
    print_table([("class", *columns), *rows])
    scored = len(result.iou) - len(result.left_out)
    print(f"mIoU {result.miou:.2f} over {scored} classes, {result.count} images of {result.split}")
    if absent := [name for name in result.left_out if result.iou[name] is None]:
        print(f"Left out, as neither labelled nor predicted: {', '.join(absent)}")
    if unscored := [name for name in result.left_out if name not in absent]:
        print(f"Left out by the model's data.unscored: {', '.join(unscored)}")
    for name, value in result.subsets.items():
        print(f"mIoU {value:.2f} for {name}, as papers report it")


def _score(value: float | None) -> str:
    return "–" if value is None else f"{value:.2f}"


def print_predictions(done: Predictions, out: str) -> None:
    print(f"Wrote {len(done.masks):,} masks to {out}")
    if archive := done.submission:
        print(
            f"Wrote and checked {archive.path}: a valid mask for each of {archive.count:,} images."
        )
        print(*archive.obstacles or ["That is the server's full count."], sep="\n")
