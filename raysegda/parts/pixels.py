"""Per-pixel losses and statistics, all of fixed shape."""

import torch
import torch.nn.functional as F
from torch import Tensor

from raysegda.data.images import VOID
from raysegda.models.layers import resize
from raysegda.models.segmenter import Output
from raysegda.models.windows import cut
from raysegda.parts.base import View

DETAIL_WEIGHT = 0.1  # HRDA


def cross_entropy(logits: Tensor, labels: Tensor, weights: Tensor, corners: bool = False) -> Tensor:
    """Eq. 1 and 4 as a mean over all pixels, void ones included, as in DAFormer."""
    # The loss wants classes outermost, and the copy is cheapest before upsampling.
    upsampled = resize(logits.contiguous(), labels.shape[-2:], corners)
    return (
        F.cross_entropy(upsampled, labels, ignore_index=VOID, reduction="none") * weights
    ).mean()


def view_loss(output: Output, view: View, corners: bool) -> Tensor:
    loss = cross_entropy(output.logits, view.labels, view.weights, corners)
    if output.detail is None:
        return loss
    logits, window = output.detail
    detail = cross_entropy(logits, cut(view.labels, window), cut(view.weights, window), corners)
    return loss.lerp(detail, DETAIL_WEIGHT)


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
