"""A model's confusion matrices on a dataset, and the scores that they give. Needs no torch."""

from collections.abc import Callable, Sequence

import numpy as np

from raysegda.data.dataset import Dataset
from raysegda.data.metrics import Scores, confusion_matrix, scores_from
from raysegda.data.prefetch import ahead, side_by_side
from raysegda.models.allocator import keep_freed_memory
from raysegda.models.interface import Model
from raysegda.models.suiting import suited_to

READ_AHEAD = 4
OPEN_DOMAIN = "overcast"  # C-Driving is scored with it, and without it as "compound"

# Is given a row, its label, its predicted mask and their confusion matrix.
Observer = Callable[[int, np.ndarray, np.ndarray, np.ndarray], object]


def count_pixels(
    model: Model, dataset: Dataset, rows: Sequence[int], observe: Observer | None = None
) -> np.ndarray:
    """A confusion matrix for each of the dataset's conditions."""
    keep_freed_memory()
    model = suited_to(model, dataset)
    counts, size = _conditions(dataset), len(model.classes)
    condition_of = np.repeat(np.arange(len(counts)), list(counts.values()))
    matrices = np.zeros((len(counts), size, size), np.int64)
    pairs = ahead(lambda row: (dataset.image(row), dataset.label(row)), rows, READ_AHEAD)
    masks = side_by_side(lambda pair: (model.segment(pair[0]), pair[1]), pairs, model.at_once)
    for row, (mask, label) in zip(rows, masks, strict=True):
        matrix = confusion_matrix(label, mask, size)
        matrices[condition_of[row]] += matrix
        if observe:
            observe(row, label, mask, matrix)
    return matrices


def scores_of(matrices: np.ndarray, model: Model, dataset: Dataset) -> Scores:
    """`matrices` are `count_pixels`', of all rows."""
    classes, split = model.classes, dataset.manifest.split or dataset.location
    conditions = {
        name: scores_from(matrix, classes, count, model.unscored, f"{split} {name}")
        for (name, count), matrix in zip(_conditions(dataset).items(), matrices, strict=True)
        if name
    }
    scores = scores_from(matrices.sum(0), classes, len(dataset), model.unscored, split, conditions)
    if OPEN_DOMAIN in conditions:
        compound = matrices.sum(0) - conditions[OPEN_DOMAIN].confusion
        scores.subsets["compound"] = scores_from(compound, classes, 0, model.unscored).miou
    return scores


def _conditions(dataset: Dataset) -> dict[str, int]:
    return dataset.manifest.conditions or {"": len(dataset)}
