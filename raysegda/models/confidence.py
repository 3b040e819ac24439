"""How sure a model is of each pixel, from scores at a lower resolution."""

from collections.abc import Sequence

import torch
from torch import Tensor

from raysegda.models.layers import resize
from raysegda.models.upsampling import VALUES_AT_ONCE, neighbours


def upsampled_confidence(
    scores: Tensor, size: Sequence[int], corners: bool, are_logits: bool
) -> Tensor:
    """The likeliest class's probability after a bilinear resize to `size`, as uint8 of 0 to 255.

    `scores` are K×h×w logits, or sums of probabilities. They are never held at full size.
    """
    count, height, _ = scores.shape
    rows = resize(scores[None], (height, size[1]), corners)[0]
    places = (t.to(scores.device) for t in neighbours(height, size[0], corners))
    at_once, bands = max(1, VALUES_AT_ONCE // (count * size[1])), []
    for above, below, share in zip(*(t.split(at_once) for t in places), strict=True):
        band = rows[:, above].lerp_(rows[:, below], share[:, None])
        best = band.softmax(0).amax(0) if are_logits else band.amax(0) / band.sum(0)
        bands.append(best.mul_(255).round_().byte())
    return torch.cat(bands)
