"""The loss between logits and labels."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from raysegda.data.images import VOID
from raysegda.models.layers import resize

MIN_SHARE = 1e-3  # bounds the weight of a class that hardly occurs


@dataclass(frozen=True)
class Criterion:
    """Cross-entropy (Eq. 1 and 4) as a mean over all pixels, void ones too, as in DAFormer."""

    corners: bool = False  # as logits are upsampled to the labels
    class_weights: Tensor | None = None
    dice: float = 0.0  # the weight of the Dice loss

    def __call__(self, logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        # The loss wants classes outermost, and the copy is cheapest before upsampling.
        upsampled = resize(logits.contiguous(), labels.shape[-2:], self.corners)
        if self.dice or self.class_weights is not None:
            return self.on_shares(upsampled, class_shares(labels, weights, upsampled))
        each = F.cross_entropy(upsampled, labels, ignore_index=VOID, reduction="none")
        return (each * weights).mean()

    def on_shares(self, logits: Tensor, shares: Tensor) -> Tensor:
        log_p = logits.log_softmax(1)
        by_class = -(shares * log_p).mean((0, 2, 3))
        loss = (by_class if self.class_weights is None else by_class * self.class_weights).sum()
        return loss + self.dice * dice_loss(log_p.exp(), shares) if self.dice else loss


def class_weights(pixels: Tensor, balance: float) -> Tensor:
    """Each class's share to the power of -`balance`, scaled so that the mean pixel weighs 1."""
    shares = pixels / pixels.sum()
    weights = (shares + MIN_SHARE) ** -balance
    return (weights / (weights @ shares)).float()


def class_shares(labels: Tensor, weights: Tensor, logits: Tensor) -> Tensor:
    """Like `logits`: each class's share of the pixels under a cell, by their weights."""
    _, count, height, width = logits.shape
    classes = torch.arange(count, device=labels.device)[:, None, None]
    shares = (labels[:, None] == classes) * weights[:, None].float()
    if shares.shape == logits.shape:
        return shares
    return F.adaptive_avg_pool2d(shares, (height, width))


def dice_loss(probabilities: Tensor, shares: Tensor) -> Tensor:
    """One minus the classes' mean soft Dice over the group (nnU-Net), times the mean weight."""
    weights = shares.sum(1, keepdim=True)
    overlap = (probabilities * shares).sum((0, 2, 3))
    size = (probabilities * weights + shares).sum((0, 2, 3))
    return weights.mean() * (1 - (2 * overlap + 1) / (size + 1)).mean()
