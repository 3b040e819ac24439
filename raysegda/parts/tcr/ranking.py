"""TCR's reliability pass: how far each image's labels for each class can be trusted."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from raysegda.config.schema import TcrSettings
from raysegda.data.images import VOID, encode_png
from raysegda.data.metrics import class_iou, confusion_matrix
from raysegda.data.plan import SamplePlan
from raysegda.models import distributed
from raysegda.models.layers import resize
from raysegda.models.trained import TrainedModel
from raysegda.parts.pixels import histogram, most_likely
from raysegda.parts.tcr.store import MaskStore

# A class is present from 50 pixels, or from this share of a small frame.
MIN_PIXELS, MIN_SHARE = 50, 1 / 400
# Confidences crowd near 1, so their histogram is over -log(1 - p), which fp32 keeps below 17.
BINS, BINS_PER_NAT = 4096, 240
BALANCE_ROUNDS = 50


@dataclass(frozen=True)
class Finding:
    """About one image."""

    reliability: np.ndarray  # per class: 0 rules it out, infinity rules it in
    present: np.ndarray  # per class
    coarse: bytes  # its labels at the head's resolution
    mask: bytes  # the labels it would donate


def choose_donors(reliability: np.ndarray, keep: float) -> np.ndarray:
    """Per class, the best `keep` share of the images with any reliability, rounded up."""
    candidates = reliability > 0
    place = (-reliability).argsort(0, kind="stable").argsort(0)
    quota = np.ceil(keep * candidates.sum(0) - 1e-9).clip(min=1)
    return candidates & ((place < quota) | np.isinf(reliability))


def balanced_weights(present: np.ndarray) -> np.ndarray:
    """Image probabilities for drawing class k by 1/ln(1.01 + f_k), then one of its images.

    f_k is k's share of the class occurrences in the images drawn. The reference keeps a running
    count; this is the point where that count settles, which needs no history.
    """
    weights = np.full(len(present), 1 / len(present))
    images_of = present[:, present.any(0)].astype(np.float64)
    if not images_of.size:
        return weights
    for _ in range(BALANCE_ROUNDS):
        occurrences = weights @ images_of
        chances = 1 / np.log(1.01 + occurrences / occurrences.sum())
        weights = (weights + images_of @ (chances / chances.sum() / images_of.sum(0))) / 2
    return weights / weights.sum()


@dataclass
class Survey:
    """The workers share out the images, and all end with the findings on every image."""

    plan: SamplePlan
    teacher: TrainedModel
    settings: TcrSettings

    def run(self, history: MaskStore | None) -> list[Finding]:
        class_count = len(self.teacher.classes)
        by_entropy = self.settings.rank == "entropy"
        floors = self._confidence_floors() if history is None and not by_entropy else None
        findings = []
        for row, logits, confidence, labels in self._predictions():
            coarse = logits[0].max(0).indices.byte().cpu().numpy()
            present = self._present(labels)
            if by_entropy:
                reliability = _certainty_by_class(logits)
            elif history is not None:
                reliability = class_iou(confusion_matrix(history[row], coarse, class_count), 0)
            elif floors is not None:
                labels = labels.masked_fill(_bin(confidence) < floors[labels], VOID)
                reliability = np.where(self._present(labels), np.inf, 0)
            mask = encode_png(labels.byte().cpu().numpy())
            findings.append(
                Finding(np.where(present, reliability, 0), present, encode_png(coarse), mask)
            )
        return distributed.gather(findings)

    def _predictions(self) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
        assert self.plan.target is not None
        corners = self.teacher.architecture.align_corners
        for row in distributed.shard(len(self.plan.target)):
            frame = self.plan.target_frame(row)
            logits = self.teacher.logits(frame)
            confidence, labels = most_likely(resize(logits.contiguous(), frame.shape[:2], corners))
            yield row, logits, confidence[0], labels[0]

    def _confidence_floors(self) -> Tensor:
        """With no earlier pass to go by: each class's most confident `keep` of all pixels."""
        size = len(self.teacher.classes) * BINS
        counts = torch.zeros(size, dtype=torch.int64, device=self.teacher.network.mean.device)
        for _, _, confidence, labels in self._predictions():
            counts += histogram(labels * BINS + _bin(confidence), size)
        below = distributed.all_reduce(counts).view(-1, BINS).cumsum(1).double()
        return (below <= (1 - self.settings.keep) * below[:, -1:]).sum(1)

    def _present(self, labels: Tensor) -> np.ndarray:
        counts = histogram(labels, VOID + 1)[: len(self.teacher.classes)]
        return (counts >= min(MIN_PIXELS, MIN_SHARE * labels.numel())).cpu().numpy()


def _bin(confidence: Tensor) -> Tensor:
    return (-BINS_PER_NAT * torch.log1p(-confidence)).clamp(0, BINS - 1).long()


def _certainty_by_class(logits: Tensor) -> np.ndarray:
    """TCR-Prob: falls as the mean softmax entropy of a class's pixels rises. 0 if it has none."""
    probabilities = logits[0].softmax(0)
    labels = probabilities.max(0).indices.flatten().cpu().numpy()
    entropy = torch.special.entr(probabilities).sum(0).flatten().cpu().numpy()
    counts, totals = (np.bincount(labels, w, len(probabilities)) for w in (None, entropy))
    return np.exp(-totals / np.maximum(counts, 1)) * (counts > 0)
