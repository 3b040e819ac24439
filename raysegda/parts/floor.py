"""Keeping small classes in the pseudo-labels, which self-training would wear away or blow up."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from raysegda.data.images import VOID, Box
from raysegda.data.plan import PADDING
from raysegda.models import distributed
from raysegda.parts.base import Context, Group, Part, Values, evaluating
from raysegda.parts.pixels import histogram, nearest

RATE = 0.05  # of the shares' moving average, and of the bias
MAX_BIAS = 2.0
# Of the pixels, and of the class's share of the source.
CAP, SOURCE_CAP = 0.05, 2
GROWTH = 1.2
EPSILON = 1e-5


class ClassFloor(Part):
    """Raises the teacher's logit of a class for as long as its share is under its floor.

    The floor is a fraction of the class's share when self-training began, so a class that the
    target lacks is not conjured up. It is capped, so one that was predicted too often may shrink.

    A small class can also run away. Where there is a source to go by, its logit is lowered once it
    has outgrown both its first share and its share of the source.
    """

    floors: Tensor
    ceilings: Tensor
    shares: Tensor
    bias: Tensor

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        for name in ("floors", "ceilings", "shares", "bias"):
            self.register_buffer(name, torch.zeros(len(context.classes)))
        self._seen: list[Tensor] = []

    def begin_phase(self, step: int) -> None:
        if step != self.config.source_steps:
            return
        plan, teacher = self.context.plan, self.context.as_model(self.context.teacher())
        assert plan.target is not None
        rows, counts = plan.target.scored_rows(), torch.zeros_like(self.shares)
        with evaluating(teacher.network):
            for index in distributed.shard(len(rows)):
                frame = plan.target.image(rows[index])
                labels = teacher.logits(frame)[0].max(0).indices.cpu().numpy()
                chances = _coverage(frame.shape[:2], labels.shape, self.config.data.teacher_crop)
                counts += counts.new_tensor(np.bincount(labels.ravel(), chances, len(counts)))
        self.shares = distributed.all_reduce(counts) / counts.sum()
        source = plan.class_pixels.sum(0) / plan.class_pixels.sum() if plan.source else np.ones(1)
        caps = np.minimum(SOURCE_CAP * source, CAP)
        self.floors = self.config.pseudo.floor * self.shares.minimum(counts.new_tensor(caps))
        ceilings = GROWTH * self.shares.maximum(counts.new_tensor(source))
        self.ceilings = ceilings.where(self.shares < CAP, 1.0)

    def prepare(self, group: Group) -> None:
        group.class_bias = self.bias

    def label(self, group: Group) -> Values:
        # Without the bias, which therefore stays until the network itself has the class back.
        own = group.teacher_output.logits.max(1).indices
        own = own.masked_fill(nearest(group.target_region, own.shape[-2:]) == PADDING, VOID)
        self._seen.append(histogram(own, VOID + 1)[: len(self.bias)])
        return {}

    def after_step(self, step: int) -> Values:
        counts = distributed.all_reduce(torch.stack(self._seen).sum(0))
        self._seen.clear()
        self.shares = self.shares.lerp(counts / counts.sum().clamp(min=1), RATE)
        up, down = (
            RATE * ((bound + EPSILON) / (self.shares + EPSILON)).log().clamp(-1, 1)
            for bound in (self.floors, self.ceilings)
        )
        raised = (self.bias.clamp(min=0) + up).clamp(0, MAX_BIAS)
        self.bias = raised + (self.bias.clamp(max=0) + down).clamp(-MAX_BIAS, 0)
        return {"pseudo/bias": self.bias}


def _coverage(frame: Sequence[int], cells: Sequence[int], crop: Box) -> np.ndarray:
    """For each cell, flat, its chance of being in a crop. Random crops favour a frame's middle."""
    sides = []
    for length, count, side in zip(frame, cells, crop[::-1], strict=True):
        centres = (np.arange(count) + 0.5) * length / count
        plateau = max(min(side, length - side), 1)
        sides.append(np.minimum(centres, length - centres).clip(max=plateau))
    chances = np.outer(*sides).ravel()
    return chances / chances.sum()
