"""The class of each pixel, from logits at a lower resolution."""

from collections.abc import Sequence

import torch
from torch import Tensor

from raysegda.models.layers import channels_last, resize

VALUES_AT_ONCE = 2**20


def neighbours(length: int, target: int, corners: bool) -> tuple[Tensor, Tensor, Tensor]:
    """For each position after a linear resize: the two that it lies between, and how far along."""
    positions = torch.arange(target, dtype=torch.float32)
    if corners:
        positions *= (length - 1) / max(target - 1, 1)
    else:
        positions = ((positions + 0.5) * (length / target) - 0.5).clamp(min=0)
    before = positions.long().clamp(max=length - 1)
    return before, (before + 1).clamp(max=length - 1), positions - before


def upsampled_argmax(logits: Tensor, size: Sequence[int], corners: bool = False) -> Tensor:
    """The argmax of K×h×w logits after a bilinear resize to `size`, as uint8.

    A class that wins in two neighbouring rows wins everywhere between them. So only the width is
    resized in full, and the height only where the rows disagree.
    """
    count, height, _ = logits.shape
    rows = resize(channels_last(logits[None]), (height, size[1]), corners)[0].permute(1, 2, 0)
    winners = rows.max(2).indices.byte()
    above, below, share = (t.to(logits.device) for t in neighbours(height, size[0], corners))
    labels = winners[above]
    for disputed in (labels != winners[below]).nonzero().split(VALUES_AT_ONCE // count):
        y, x = disputed.unbind(1)
        between = rows[above[y], x].lerp_(rows[below[y], x], share[y, None])
        labels[y, x] = between.max(1).indices.byte()
    return labels
