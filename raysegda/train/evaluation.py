"""Scoring a model on a whole dataset, at native resolution."""

from collections.abc import Callable

import numpy as np
import torch

from raysegda.data.dataset import Dataset
from raysegda.data.metrics import Scores, confusion_matrix, scores_from
from raysegda.data.prefetch import ahead
from raysegda.models import distributed
from raysegda.models.allocator import keep_freed_memory
from raysegda.models.trained import TrainedModel
from raysegda.parts.base import evaluating

READ_AHEAD = 4
OPEN_DOMAIN = "overcast"  # C-Driving is scored with it, and without it as "compound"


# Is given a row, its label, its predicted mask and their confusion matrix.
Observer = Callable[[int, np.ndarray, np.ndarray, np.ndarray], object]


def evaluate(model: TrainedModel, dataset: Dataset, observe: Observer | None = None) -> Scores:
    """The workers share out the images, and all return the same scores."""
    keep_freed_memory()
    classes, manifest = model.classes, dataset.manifest
    counts = manifest.conditions or {"": len(dataset)}
    condition_of = np.repeat(np.arange(len(counts)), list(counts.values()))
    matrices = np.zeros((len(counts), len(classes), len(classes)), np.int64)
    rows = distributed.shard(len(dataset))
    pairs = ahead(lambda row: (dataset.image(row), dataset.label(row)), rows, READ_AHEAD)
    with evaluating(model.network):
        for row, (image, label) in zip(rows, pairs, strict=True):
            mask = model.segment(image)
            matrix = confusion_matrix(label, mask, len(classes))
            matrices[condition_of[row]] += matrix
            if observe:
                observe(row, label, mask, matrix)
    pooled = distributed.all_reduce(torch.from_numpy(matrices).to(model.network.mean.device))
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
