"""Pixel contrast (Eq. 14), with ContrastiveSeg's hard-example sampling."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raysegda.data.images import VOID
from raysegda.models.heads import Output
from raysegda.parts.base import Context, Group, Part, Values, View, on_device
from raysegda.parts.pixels import histogram, nearest

MAX_PER_PAIR = 100
# ContrastiveSeg skips a class with 100 cells or fewer; the paper's maps are 128².
MIN_PAIR_SHARE = 100 / 128**2
# Finite, so that an anchor without negatives gives a zero gradient and not NaN.
EXCLUDED = -1e4


def sample_pixels(
    labels: Tensor, wrong: Tensor, luck: Tensor, class_count: int, budget: int
) -> tuple[Tensor, Tensor]:
    """Flat indices of `budget` pixels, and which of them were really chosen.

    Each (image, class) pair gets an equal quota, half of it for misclassified pixels. Either kind
    fills the other's shortfall. `luck`, in [0, 1), orders the pixels of a kind.
    """
    pairs = len(labels) * class_count
    image = torch.arange(len(labels), device=labels.device).view(-1, 1, 1)
    pair = torch.where(labels == VOID, pairs, image * class_count + labels)
    kind = (2 * pair + wrong).flatten()
    counts = histogram(kind, 2 * pairs + 2)
    right_count, wrong_count = counts.view(-1, 2).unbind(1)
    eligible = right_count + wrong_count > MIN_PAIR_SHARE * labels[0].numel()
    eligible &= torch.arange(pairs + 1, device=labels.device) < pairs  # The last pair is void.
    quota = (budget // eligible.sum().clamp(min=1)).clamp(1, MAX_PER_PAIR) * eligible
    wrong_quota = torch.minimum(wrong_count, torch.maximum(quota // 2, quota - right_count))
    quotas = torch.stack([quota - wrong_quota, wrong_quota], 1).flatten()

    order = (kind + luck.flatten().double()).argsort(stable=True)
    place = torch.arange(len(order), device=order.device) - (counts.cumsum(0) - counts)[kind[order]]
    chosen = place < quotas[kind[order]]
    front = chosen.to(torch.uint8).argsort(descending=True, stable=True)[:budget]
    return order[front], chosen[front]


def contrastive_loss(features: Tensor, labels: Tensor, real: Tensor, temperature: float) -> Tensor:
    """Eq. 14, averaged over the anchors that have a positive."""
    features = F.normalize(features, dim=1)
    similarity = features @ features.T / temperature
    both, same = real[:, None] & real, labels[:, None] == labels
    positive = (both & same).fill_diagonal_(False)
    negatives = similarity.masked_fill(same | ~both, EXCLUDED).logsumexp(1, keepdim=True)
    # -log(s⁺ / (s⁺ + Σ s⁻)) = softplus(log Σ s⁻ - log s⁺)
    terms = F.softplus(negatives - similarity) * positive
    positives = positive.sum(1)
    return (terms.sum(1) / positives.clamp(min=1)).sum() / (positives > 0).sum().clamp(min=1)


class PixelContrast(Part):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        inputs, width = context.student.head.width, self.config.model.width
        self.project = nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width))

    def losses(self, group: Group, view: View, output: Output) -> Values:
        if view.name not in ("source", "target"):
            return {}
        settings = self.config.contrast
        labels = view.labels if view.name == "source" else self._target_labels(group, view)
        labels = nearest(labels, output.hidden.shape[-2:])
        predicted = nearest(output.logits.detach().max(1).indices, labels.shape[-2:])
        luck = on_device(group.rng(f"contrast {view.name}").random(labels.shape), labels)
        index, real = sample_pixels(
            labels, predicted != labels, luck, len(self.context.classes), settings.samples
        )
        features = self.project(output.hidden.permute(0, 2, 3, 1).flatten(0, 2)[index])
        with torch.autocast(features.device.type, enabled=False):
            loss = contrastive_loss(
                features.float(), labels.flatten()[index], real, settings.temperature
            )
        # L_con is the mean over the passes.
        passes = self.config.supervised + self.config.teacher.enabled
        return {f"contrast_{view.name}": settings.weight * loss / passes}

    def _target_labels(self, group: Group, view: View) -> Tensor:
        if not self.config.contrast.refined:
            return torch.where(group.pasted, view.labels, group.teacher_labels)
        if group.noisy is None:
            return view.labels
        # What was pasted over a noisy pixel has a true label.
        doubted = group.noisy if self.config.prn.revision == 1 else group.noisy & ~group.pasted
        return view.labels.masked_fill(doubted, VOID)
