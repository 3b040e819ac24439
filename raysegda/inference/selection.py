"""Which images are most worth labelling: those that look like what the model doubts elsewhere."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from raysegda.models.heads import Output
from raysegda.models.trained import TrainedModel

PATCHES, DIMENSIONS, QUERIES = 256, 128, 4096
MAX_GRID = 48  # patches along a side
# A model is often sure and wrong in a new domain, so every patch counts a little.
MIN_DOUBT = 0.1


@dataclass(frozen=True)
class Survey:
    """A sample of one image's patches."""

    features: Tensor  # P×D
    labels: Tensor
    doubt: Tensor  # one minus the top probability

    @classmethod
    @torch.no_grad()
    def of(cls, model: TrainedModel, image: np.ndarray) -> "Survey":
        pieces: list[tuple[Tensor, ...]] = []  # one for each window
        with model.network.register_forward_hook(lambda *call: pieces.append(_patches(call[-1]))):
            model.segment(image)
        features, labels, doubt = (torch.cat(column) for column in zip(*pieces, strict=True))
        draws = torch.Generator().manual_seed(0)
        # A random projection keeps the angles, in a fraction of the memory.
        projection = torch.randn(features.shape[1], DIMENSIONS, generator=draws)
        # Small classes first, or an even sample would miss them.
        chances = labels.bincount()[labels].float().rsqrt()
        kept = chances.multinomial(min(PATCHES, len(labels)), generator=draws)
        return cls(features[kept] @ projection, labels[kept], doubt[kept])


def _patches(output: Output) -> tuple[Tensor, ...]:
    """A network that shows no features is judged by its logits."""
    maps = output.features[-1] if output.features else output.logits
    grid = min(maps.shape[2], MAX_GRID), min(maps.shape[3], MAX_GRID)
    probabilities = output.logits.float().softmax(1)
    doubt = 1 - probabilities.amax(1, keepdim=True)
    features, means, doubt = (
        F.adaptive_avg_pool2d(one.float(), grid).permute(0, 2, 3, 1).flatten(0, 2).cpu()
        for one in (maps, probabilities, doubt)
    )
    return features, means.argmax(1), doubt[:, 0]


def most_useful(surveys: Sequence[Survey], count: int) -> list[tuple[int, float]]:
    """The best images in order, each with the coverage that it and those before it reach."""
    features = torch.cat([survey.features for survey in surveys])
    labels, centre = torch.cat([survey.labels for survey in surveys]), features.mean(0)
    doubt = torch.cat([survey.doubt for survey in surveys])
    # mIoU counts the classes alike, so a small one's patches count for more.
    worth = (doubt + MIN_DOUBT) * labels.bincount()[labels].float().rsqrt()
    drawn = worth.multinomial(QUERIES, True, generator=torch.Generator().manual_seed(0))
    queries = F.normalize(features[drawn] - centre, dim=1)
    likeness = [(F.normalize(s.features - centre, dim=1) @ queries.T).amax(0) for s in surveys]
    return greedy_cover(torch.stack(likeness).clamp(min=0), count)


def greedy_cover(likeness: Tensor, count: int) -> list[tuple[int, float]]:
    """Facility location: each row chosen most raises the mean of the columns' best likeness."""
    covered, chosen = torch.zeros(likeness.shape[1]), dict[int, float]()
    for _ in range(count):
        totals = likeness.maximum(covered).mean(1)
        totals[list(chosen)] = -1
        best = int(totals.argmax())
        covered, chosen[best] = covered.maximum(likeness[best]), float(totals[best])
    return list(chosen.items())
