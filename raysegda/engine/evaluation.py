"""IoU from one confusion matrix over a whole dataset, at native resolution."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from raysegda import distributed
from raysegda.data.dataset import Dataset
from raysegda.data.images import VOID
from raysegda.models.trained import TrainedModel
from raysegda.parts.base import evaluating


@dataclass(frozen=True)
class Scores:
    """In percent. A class that is neither labelled nor predicted has no IoU and is left out."""

    miou: float
    iou: dict[str, float | None]
    count: int


def confusion_matrix(truth: np.ndarray, predicted: np.ndarray, class_count: int) -> np.ndarray:
    """Rows are the true classes. Void pixels are dropped."""
    pairs = truth.astype(np.uint16) * class_count + predicted
    counts = np.bincount(pairs.ravel(), minlength=(VOID + 1) * class_count)
    return counts.reshape(-1, class_count)[:class_count]


def scores_from(matrix: np.ndarray, classes: list[str], count: int) -> Scores:
    overlap = matrix.diagonal()
    union = matrix.sum(0) + matrix.sum(1) - overlap
    iou = [float(100 * i / u) if u else None for i, u in zip(overlap, union, strict=True)]
    miou = float(np.mean([value for value in iou if value is not None]))
    return Scores(miou, dict(zip(classes, iou, strict=True)), count)


def evaluate(
    model: TrainedModel, dataset: Dataset, advance: Callable[[int], object] = lambda rows: None
) -> Scores:
    """The workers share out the images, and all return the same scores."""
    class_count = len(model.classes)
    matrix = np.zeros((class_count, class_count), np.int64)
    with evaluating(model.network):
        for row in distributed.my_share(len(dataset)):
            predicted = model.segment(dataset.image(row))
            matrix += confusion_matrix(dataset.label(row), predicted, class_count)
            advance(1)
    pooled = distributed.total(torch.from_numpy(matrix).to(model.network.mean.device))
    return scores_from(pooled.cpu().numpy(), model.classes, len(dataset))
