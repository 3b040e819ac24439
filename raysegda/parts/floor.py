"""Keeping small classes in the pseudo-labels, which self-training would wear away."""

import numpy as np
import torch
from torch import Tensor

from raysegda.data.images import VOID
from raysegda.data.sampling import spread
from raysegda.models import distributed
from raysegda.parts.base import Context, Group, Part, Values, evaluating
from raysegda.parts.pixels import histogram

IMAGES = 32
RATE = 0.05  # of the shares' moving average, and of the bias
MAX_BIAS = 3.0
# Of the pixels, and of the class's share of the source.
CAP, SOURCE_CAP = 0.05, 2
EPSILON = 1e-5


class ClassFloor(Part):
    """Raises the teacher's logit of a class for as long as its share is under its floor.

    The floor is a fraction of the class's share when self-training began, so a class that the
    target lacks is not conjured up. It is capped, so one that was predicted too often may shrink.
    """

    floors: Tensor
    shares: Tensor
    bias: Tensor

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        for name in ("floors", "shares", "bias"):
            self.register_buffer(name, torch.zeros(len(context.classes)))
        self._seen: list[Tensor] = []

    def begin_phase(self, step: int) -> None:
        if step != self.config.source_steps:
            return
        plan, teacher = self.context.plan, self.context.as_model(self.context.teacher())
        assert plan.target is not None
        rows, counts = spread(IMAGES, len(plan.target)), torch.zeros_like(self.shares)
        with evaluating(teacher.network):
            for index in distributed.shard(len(rows)):
                labels = teacher.logits(plan.target.image(rows[index])).max(1).indices
                counts += histogram(labels, len(counts))
        self.shares = distributed.all_reduce(counts) / counts.sum()
        source = plan.class_pixels.sum(0) / plan.class_pixels.sum() if plan.source else np.ones(1)
        caps = np.minimum(SOURCE_CAP * source, CAP)
        self.floors = self.config.pseudo.floor * self.shares.minimum(counts.new_tensor(caps))

    def prepare(self, group: Group) -> None:
        group.class_bias = self.bias

    def label(self, group: Group) -> Values:
        self._seen.append(histogram(group.teacher_labels, VOID + 1)[: len(self.bias)])
        return {}

    def after_step(self, step: int) -> Values:
        counts = distributed.all_reduce(torch.stack(self._seen).sum(0))
        self._seen.clear()
        self.shares = self.shares.lerp(counts / counts.sum().clamp(min=1), RATE)
        shortfall = ((self.floors + EPSILON) / (self.shares + EPSILON)).log().clamp(-1, 1)
        self.bias = (self.bias + RATE * shortfall).clamp(0, MAX_BIAS)
        return {"pseudo/bias": self.bias}
