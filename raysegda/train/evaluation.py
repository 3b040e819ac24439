"""Scoring a model on a whole dataset, at native resolution."""

import torch

from raysegda.data.dataset import Dataset
from raysegda.data.metrics import Scores
from raysegda.models import distributed
from raysegda.models.trained import TrainedModel
from raysegda.parts.base import evaluating
from raysegda.train.counting import Observer, count_pixels, scores_of


def evaluate(model: TrainedModel, dataset: Dataset, observe: Observer | None = None) -> Scores:
    """The workers share out the images, and all return the same scores."""
    with evaluating(model.network):
        matrices = count_pixels(model, dataset, distributed.shard(len(dataset)), observe)
    pooled = distributed.all_reduce(torch.from_numpy(matrices).to(model.network.mean.device))
    return scores_of(pooled.cpu().numpy(), model, dataset)
