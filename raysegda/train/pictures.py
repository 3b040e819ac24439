"""Panels that show what a run is learning from and what it predicts."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from raysegda.data.dataset import Dataset
from raysegda.data.sheets import sheet, spread_rows, tile
from raysegda.models.suiting import suited_to
from raysegda.models.trained import TrainedModel
from raysegda.parts.base import Group, evaluating
from raysegda.storage.files import write_bytes

SAMPLE_ROWS = 3


def save_sheet(path: Path, columns: Mapping[str, Sequence[np.ndarray]]) -> None:
    write_bytes(path, sheet([(title, list(map(tile, items))) for title, items in columns.items()]))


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


def save_predictions(path: Path, model: TrainedModel, dataset: Dataset, labelled: bool) -> None:
    rows = spread_rows(dataset, SAMPLE_ROWS)
    images, own = [dataset.image(row) for row in rows], suited_to(model, dataset)
    with evaluating(model.network):
        masks = [own.segment(image) for image in images]
    images = [own.intake.picture(image) for image in images]
    labels = {"label": [dataset.label(row) for row in rows]} if labelled else {}
    save_sheet(path, {"image": images, **labels, "prediction": masks})


def _pixels(images: Tensor) -> list[np.ndarray]:
    return list(
        (images[:, :3].clamp(0, 1) * 255).byte().permute(0, 2, 3, 1)[:SAMPLE_ROWS].cpu().numpy()
    )


def _masks(labels: Tensor) -> list[np.ndarray]:
    return list(labels[:SAMPLE_ROWS].cpu().numpy())
