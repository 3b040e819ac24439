"""IoU from one confusion matrix over a whole dataset, at native resolution."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from raysegda import distributed
from raysegda.allocator import keep_freed_memory
from raysegda.config.benchmarks import CITYSCAPES_CLASSES, SYNTHIA_MEANS
from raysegda.data.dataset import Dataset
from raysegda.data.images import VOID
from raysegda.data.masks import value_counts
from raysegda.models.trained import TrainedModel
from raysegda.parts.base import evaluating
from raysegda.threads import ahead

READ_AHEAD = 4
OPEN_DOMAIN = "overcast"  # C-Driving is scored with it, and without it as "compound"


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


def evaluate(
    model: TrainedModel, dataset: Dataset, advance: Callable[[int], object] = lambda rows: None
) -> Scores:
    """The workers share out the images, and all return the same scores."""
    keep_freed_memory()
    classes, manifest = model.classes, dataset.manifest
    counts = manifest.conditions or {"": len(dataset)}
    condition_of = np.repeat(np.arange(len(counts)), list(counts.values()))
    matrices = np.zeros((len(counts), len(classes), len(classes)), np.int64)
    rows = distributed.my_share(len(dataset))
    pairs = ahead(lambda row: (dataset.image(row), dataset.label(row)), rows, READ_AHEAD)
    with evaluating(model.network):
        for row, (image, label) in zip(rows, pairs, strict=True):
            matrix = confusion_matrix(label, model.segment(image), len(classes))
            matrices[condition_of[row]] += matrix
            advance(1)
    pooled = distributed.total(torch.from_numpy(matrices).to(model.network.mean.device))
    matrices, split = pooled.cpu().numpy(), manifest.split or dataset.location
    conditions = {
        name: scores_from(matrix, classes, count, model.unscored, f"{split} {name}")
        for (name, count), matrix in zip(counts.items(), matrices, strict=True)
        if name
    }
    scores = scores_from(matrices.sum(0), classes, len(dataset), model.unscored, split, conditions)
    if OPEN_DOMAIN in conditions:
        compound = matrices.sum(0) - conditions[OPEN_DOMAIN].confusion
        scores.subsets["compound"] = scores_from(compound, classes, 0, model.unscored).miou
    return scores
