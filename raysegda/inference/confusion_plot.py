"""A picture of which classes are taken for which."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure

from raysegda.errors import InputError
from raysegda.storage.files import atomic

if TYPE_CHECKING:
    from raysegda.data.metrics import Scores

FORMATS = (".png", ".pdf", ".svg")
MAX_NUMBERED_CLASSES = 40


def check_plot_file(path: Path) -> None:
    if path.suffix.lower() not in FORMATS or path.is_dir():
        raise InputError(f"--plot: {path} must be a file that ends in {', '.join(FORMATS)}.")


def save_confusion_plot(path: Path, scores: "Scores") -> None:
    matrix, names = np.array(scores.confusion), list(scores.iou)
    shares = 100 * matrix / matrix.sum(1, keepdims=True).clip(min=1)
    side = min(3 + 0.3 * len(names), 40)
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axes = figure.subplots()
    picture = axes.imshow(shares, cmap="Blues", vmin=0, vmax=100)
    figure.colorbar(picture, shrink=0.6, label="% of the true class's pixels")
    axes.set_xticks(range(len(names)), names, rotation=90, parse_math=False)
    axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.set(xlabel="predicted", ylabel="true")
    title = f"{scores.split[-50:]}\n{scores.count} images, mIoU {scores.miou:.2f}"
    axes.set_title(title, parse_math=False)
    if len(names) <= MAX_NUMBERED_CLASSES:
        for row, column in np.argwhere(shares >= 0.5):
            share = shares[row, column]
            colour = "white" if share > 50 else "black"
            axes.text(column, row, f"{share:.0f}", ha="center", va="center", c=colour, size=8)
    with atomic(path) as partial:
        figure.savefig(partial, format=path.suffix.lower()[1:], dpi=110)
