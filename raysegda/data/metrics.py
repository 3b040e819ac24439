"""Scores from a confusion matrix."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from raysegda.config.benchmarks import CITYSCAPES_CLASSES, SYNTHIA_MEANS
from raysegda.data.images import VOID
from raysegda.data.masks import value_counts


@dataclass(frozen=True)
class Scores:
    """In percent. A class that is neither labelled nor predicted has no IoU."""

    miou: float
    iou: dict[str, float | None]
    count: int
    left_out: list[str]  # of `miou`: classes without an IoU, and the model's `data.unscored`
    subsets: dict[str, float]  # other means that papers report, such as synthia13
    confusion: list[list[int]]  # pixels; rows are the true classes
    split: str
    conditions: "dict[str, Scores]"


def confusion_matrix(truth: np.ndarray, predicted: np.ndarray, class_count: int) -> np.ndarray:
    """Rows are the true classes. Void pixels are dropped."""
    pairs = truth.astype(np.uint16) * class_count + predicted
    return value_counts(pairs, (VOID + 1) * class_count).reshape(-1, class_count)[:class_count]


def scores_from(
    matrix: np.ndarray,
    classes: list[str],
    count: int,
    unscored: Collection[str] = (),
    split: str = "",
    conditions: Mapping[str, Scores] | None = None,
) -> Scores:
    overlap = matrix.diagonal()
    union = matrix.sum(0) + matrix.sum(1) - overlap
    iou = {
        name: float(100 * i / u) if u else None
        for name, i, u in zip(classes, overlap, union, strict=True)
    }

    def mean(without: Collection[str]) -> float:
        kept = [value for name, value in iou.items() if value is not None and name not in without]
        return float(np.mean(kept or [0]))

    left_out = [name for name in classes if iou[name] is None or name in unscored]
    means = SYNTHIA_MEANS if classes == CITYSCAPES_CLASSES else {}
    subsets = {name: mean(without) for name, without in means.items()}
    return Scores(
        mean(unscored),
        iou,
        count,
        left_out,
        subsets,
        matrix.tolist(),
        split,
        {**(conditions or {})},
    )
