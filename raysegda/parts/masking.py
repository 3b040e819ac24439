"""MIC: the student must find the labels of an image with most of its patches hidden."""

import numpy as np
import torch
from torch import Tensor

from raysegda.parts.base import Group, Part, View, on_device
from raysegda.parts.photometric import jitter_and_blur
from raysegda.parts.tokens import blend


def random_cells(images: Tensor, side: int, share: float, rng: np.random.Generator) -> Tensor:
    """An N×1×H×W mask of square cells, each chosen with probability `share`."""
    count, _, height, width = images.shape
    cells = on_device(rng.random((count, 1, -(-height // side), -(-width // side))), images) < share
    return cells.repeat_interleave(side, 2).repeat_interleave(side, 3)[..., :height, :width]


class MaskedConsistency(Part):
    def views(self, group: Group) -> list[View]:
        settings, rng = self.config.mic, group.rng("mic")
        images, labels, weights = group.pseudo.images, group.pseudo.labels, group.pseudo.weights
        tokens = group.pseudo.tokens
        if group.noisy is not None and self.config.prn.replace_noisy:
            weights = weights * ~group.noisy
        if settings.images == "both":
            source, half = group.source, max(1, len(images) // 2)
            images = torch.cat([source.images[:half], images[:half]])
            labels = torch.cat([source.labels[:half], labels[:half]])
            weights = torch.cat([source.weights[:half], weights[:half]])
            if tokens is not None and source.tokens is not None:
                tokens = torch.cat([source.tokens[:half], tokens[:half]])
        else:
            images = jitter_and_blur(images, self.config.mix, rng)
        hidden = random_cells(images, settings.patch, settings.ratio, rng)
        # The mean colour is zero once normalised.
        images = torch.where(hidden, self.context.student.mean, images)
        return [View("masked", images, labels, settings.weight * weights, blend(tokens, 0, hidden))]
