"""`export`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from raysegda import api
from raysegda.cli.app import app
from raysegda.cli.inference import Window, read_inference
from raysegda.cli.options import Model

if TYPE_CHECKING:
    from raysegda.api import Export

MOST_CHANGED = 3


@app.command()
def export(
    model: Model,
    out: Annotated[str, typer.Option(metavar="FILE.onnx", help="The file to write.")],
    int8: Annotated[
        str | None,
        typer.Option(metavar="IMAGES", help="Compute in 8 bits, calibrated on these images."),
    ] = None,
    window: Window = "auto",
) -> None:
    """Write one ONNX file that turns an image of any size into its mask."""
    print(
        *summary(api.export(model, out, int8=int8, window=read_inference(window).window)), sep="\n"
    )


def summary(done: Export) -> list[str]:
    lines = [
        f"Wrote {done.path} ({done.bytes / 1e6:.1f} MB).",
        f"Checked in ONNX Runtime, in fp32: at each size tried, at least {done.agreement:.2f}% of "
        "the pixels equal the model's.",
    ]
    if change := done.int8:
        worst = sorted(change.iou.items(), key=lambda item: item[1])[:MOST_CHANGED]
        compared = f"{change.compared_on} others" if change.held_out else "the same"
        lines += [
            f"int8, calibrated on {change.calibrated_on} of the images and compared on {compared}:",
            f"  Pixels: {change.agreement:.2f}% keep their class.",
            f"  Lowest IoU with the fp32 masks: {', '.join(f'{k} {v:.1f}' for k, v in worst)}.",
            f"  Size: {change.fp32_bytes / 1e6:.1f} MB in fp32, now {done.bytes / 1e6:.1f} MB.",
            f"  Time for an image here: {1000 * change.fp32_seconds:.0f} ms in fp32, "
            f"now {1000 * change.seconds:.0f} ms.",
        ]
        if change.seconds >= change.fp32_seconds:
            lines.append("On this processor 8 bits do not make this model faster.")
        lines.append("`raysegda evaluate` on labelled images gives the change in mIoU.")
    return lines
