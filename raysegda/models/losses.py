"""The loss between logits and labels."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from raysegda.data.images import VOID
from raysegda.models.layers import resize


@dataclass(frozen=True)
class Criterion:
    corners: bool = False  # as logits are upsampled to the labels
    class_weights: Tensor | None = None
    dice: float = 0.0  # the weight of the Dice loss

    def __call__(self, logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        """Eq. 1 and 4 as a mean over all pixels, void ones included, as in DAFormer."""
        # The loss wants classes outermost, and the copy is cheapest before upsampling.
        log_p = resize(logits.contiguous(), labels.shape[-2:], self.corners).log_softmax(1)
        each = F.nll_loss(log_p, labels, self.class_weights, ignore_index=VOID, reduction="none")
        loss = (each * weights).mean()
        if not self.dice:
            return loss
        return loss + self.dice * weights.mean() * dice_loss(log_p.exp(), labels, weights)

    def on_cells(self, logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        """Cross-entropy of coarse logits with the classes' shares of the pixels under each."""
        _, count, height, width = logits.shape
        shares = F.adaptive_avg_pool2d(one_hot(labels, weights, count), (height, width))
        return F.cross_entropy(logits, shares, self.class_weights)


def one_hot(labels: Tensor, weights: Tensor, class_count: int) -> Tensor:
    """N×K×H×W, with each pixel's weight at its class. Void has none."""
    classes = torch.arange(class_count, device=labels.device)[:, None, None]
    return (labels[:, None] == classes) * weights[:, None]


def dice_loss(probabilities: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """One minus the classes' mean soft Dice, over the whole group, as in nnU-Net."""
    truth = one_hot(labels, weights, probabilities.shape[1])
    counted = truth.sum(1, keepdim=True)
    overlap, size = (probabilities * truth).sum((0, 2, 3)), (probabilities * counted + truth)
    return 1 - ((2 * overlap + 1) / (size.sum((0, 2, 3)) + 1)).mean()
