"""Panels that show what a run is learning from and what it predicts."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor

from raysegda.data.dataset import Dataset
from raysegda.data.images import colourise, fit_image
from raysegda.files import atomic
from raysegda.models.trained import TrainedModel
from raysegda.parts.base import Group, evaluating

TILE = 256
TITLE_HEIGHT = 20
GAP = 4
SAMPLE_ROWS = 3


def save_sheet(path: Path, columns: Mapping[str, Sequence[np.ndarray]]) -> None:
    """A titled column per entry, of RGB images or of masks, which are coloured."""
    tiles = [
        [fit_image(colourise(item) if item.ndim == 2 else item, (TILE, TILE)) for item in column]
        for column in columns.values()
    ]
    height = max(len(tile) for column in tiles for tile in column) + GAP
    size = (len(tiles) * (TILE + GAP) - GAP, TITLE_HEIGHT + len(tiles[0]) * height)
    sheet = Image.new("RGB", size, "white")
    for index, (title, column) in enumerate(zip(columns, tiles, strict=True)):
        left = index * (TILE + GAP)
        ImageDraw.Draw(sheet).text((left, 2), title, "black", font_size=14)
        for row, tile in enumerate(column):
            sheet.paste(Image.fromarray(tile), (left, TITLE_HEIGHT + row * height))
    with atomic(path) as partial:
        sheet.save(partial, "PNG")


def save_panel(path: Path, group: Group) -> None:
    """The target crops of one group, and the labels that the student got for them."""
    columns = {
        "image": _pixels(group.pseudo.images),
        "pseudo-label": _masks(group.teacher_labels),
    }
    if group.pseudo.labels is not group.teacher_labels:
        columns["refined label" if group.config.prn.enabled else "kept label"] = _masks(
            group.pseudo.labels
        )
    if group.noisy is not None:
        columns["noise mask"] = _pixels(group.noisy[:, None].expand(-1, 3, -1, -1).float())
    save_sheet(path, columns)


def save_predictions(path: Path, model: TrainedModel, dataset: Dataset) -> None:
    rows = np.unique(np.linspace(0, len(dataset) - 1, SAMPLE_ROWS).astype(int))
    images = [dataset.image(row) for row in rows]
    with evaluating(model.network):
        masks = [model.segment(image) for image in images]
    labels = [dataset.label(row) for row in rows]
    save_sheet(path, {"image": images, "label": labels, "prediction": masks})


def _pixels(images: Tensor) -> list[np.ndarray]:
    return list((images.clamp(0, 1) * 255).byte().permute(0, 2, 3, 1)[:SAMPLE_ROWS].cpu().numpy())


def _masks(labels: Tensor) -> list[np.ndarray]:
    return list(labels[:SAMPLE_ROWS].cpu().numpy())
