"""Per-pixel statistics, all of fixed shape."""

import torch
import torch.nn.functional as F
from torch import Tensor


def most_likely(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each pixel's top probability and its class (Eq. 3)."""
    confidence, labels = logits.contiguous().softmax(1).max(1)
    return confidence, labels


def share(selected: Tensor, valid: Tensor, dim: tuple[int, ...] = (0, 1, 2)) -> Tensor:
    """The fraction of the valid pixels that are selected."""
    return (selected & valid).sum(dim) / valid.sum(dim).clamp(min=1)


def histogram(values: Tensor, bins: int) -> Tensor:
    """Like bincount, whose output size would depend on the data."""
    values = values.flatten()
    return values.new_zeros(bins).scatter_add_(0, values, torch.ones_like(values))


def nearest(maps: Tensor, size: torch.Size) -> Tensor:
    """Resize N×H×W labels or flags."""
    resized = F.interpolate(maps[:, None].to(torch.uint8), size, mode="nearest-exact")
    return resized[:, 0].to(maps.dtype)
