"""DT-ST's pseudo-labels: average class scores, adaptive thresholds and negative labels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from raysegda.data.images import VOID
from raysegda.models import distributed
from raysegda.models.heads import Output
from raysegda.models.layers import resize
from raysegda.parts.base import Context, Group, Part, Values, View

LOWEST_THRESHOLD, PEAK_SHARE, RARE_SCORE = 0.2, 0.8, 1e-3


class ClassScores(Part):
    """ACS: a moving average of the teacher's mean probability for each class."""

    scores: Tensor

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.register_buffer("scores", torch.zeros(len(context.classes)))
        self._seen: list[Tensor] = []

    def label(self, group: Group) -> Values:
        valid = group.valid[:, None]
        now = (group.probabilities * valid).sum((0, 2, 3)) / valid.sum().clamp(min=1)
        momentum = self.config.pseudo.score_momentum if group.age else 0
        group.class_scores = now.lerp(self.scores, momentum)
        self._seen.append(group.class_scores)
        return {}

    def after_step(self, step: int) -> Values:
        self.scores = (
            distributed.all_reduce(torch.stack(self._seen).sum(0)) / self.config.train.groups
        )
        self._seen.clear()
        return {}


class AdaptiveThreshold(Part):
    """Per crop and class, keep the pixels near its peak confidence. Rare classes need less."""

    def label(self, group: Group) -> Values:
        confidence = (group.confidence * group.valid).flatten(1)
        labels = group.teacher_labels.masked_fill(~group.valid, 0).flatten(1)
        peaks = confidence.new_zeros(len(labels), len(self.context.classes))
        peaks.scatter_reduce_(1, labels, confidence, "amax")
        thresholds = PEAK_SHARE * peaks * (1 - torch.exp(-group.class_scores / RARE_SCORE))
        kept = confidence > thresholds.clamp(min=LOWEST_THRESHOLD).gather(1, labels)
        labels = labels.masked_fill(~kept, VOID).view_as(group.valid)
        group.pseudo = View("target", group.crop, labels, group.usable.float(), group.crop_tokens)
        return {}


class NegativeLabels(Part):
    """Push down the classes to which the teacher gives no more than an even share."""

    def losses(self, group: Group, view: View, output: Output) -> Values:
        if view.name != "target":
            return {}
        # The teacher never saw the pasted pixels, so it says nothing against their classes.
        judged = (group.usable & ~group.pasted)[:, None]
        threshold = self.config.pseudo.negative_threshold
        threshold = 1 / len(self.context.classes) if threshold is None else threshold
        unlikely = (group.probabilities <= threshold) & judged
        corners = self.config.model.align_corners
        logits = resize(output.logits.contiguous(), view.labels.shape[-2:], corners)
        mean = (F.softplus(logits) * unlikely).sum() / unlikely.sum().clamp(min=1)
        return {"negative": self.config.pseudo.negative_weight * mean}
