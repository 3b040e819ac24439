"""A picture of which classes are taken for which."""

import io

import numpy as np
from matplotlib.figure import Figure

from raysegda.data.fonts import any_script
from raysegda.data.metrics import Scores, headline

MAX_NUMBERED_CLASSES = 40


def confusion_plot(scores: Scores, kind: str) -> bytes:
    """A file of that kind: png, pdf or svg."""
    with any_script():
        _figure(scores).savefig(file := io.BytesIO(), format=kind, dpi=110)
    return file.getvalue()


def _figure(scores: Scores) -> Figure:
    matrix, names = np.array(scores.confusion), list(scores.iou)
    shares = 100 * matrix / matrix.sum(1, keepdims=True).clip(min=1)
    side = min(4 + 0.3 * len(names), 40)
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axes = figure.subplots()
    picture = axes.imshow(shares, cmap="Blues", vmin=0, vmax=100)
    figure.colorbar(picture, shrink=0.6, label="% of the true class's pixels")
    axes.set_xticks(range(len(names)), names, rotation=90, parse_math=False)
    axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.set(xlabel="predicted", ylabel="true")
    title = f"{scores.split[-50:]}\n{scores.count} images, {headline(scores.miou, scores.iou)}"
    axes.set_title(title, size=10, parse_math=False)
    if len(names) <= MAX_NUMBERED_CLASSES:
        for row, column in np.argwhere(shares >= 0.5):
            share = shares[row, column]
            colour = "white" if share > 50 else "black"
            axes.text(column, row, f"{share:.0f}", ha="center", va="center", c=colour, size=8)
    return figure
