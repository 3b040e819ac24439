"""The teacher: a moving average of the student that predicts on the clean target."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from raysegda.data.images import VOID
from raysegda.parts.base import Context, Group, Part, Values


class Teacher(Part):
    """Follows the student after every step."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.network = deepcopy(context.student).requires_grad_(False).eval()
        # As in DAFormer: no dropout, but BatchNorm, unless frozen, on the batch's own statistics.
        for copy, original in zip(self.network.modules(), context.student.modules(), strict=True):
            if isinstance(copy, nn.BatchNorm2d):
                copy.training = original.training
        self._averaged: list[Tensor] = list(self.network.parameters())
        self._followed: list[Tensor] = list(context.student.parameters())

    @torch.no_grad()
    def label(self, group: Group) -> Values:
        group.teacher_output = self.network(group.target)
        group.probabilities = group.to_crop(group.teacher_output.logits).contiguous().softmax(1)
        group.confidence, labels = group.probabilities.max(1)  # Eq. 3
        group.teacher_labels = labels.masked_fill(~group.valid, VOID)
        return {}

    def after_step(self, step: int) -> Values:
        # Until the cap binds, this is the plain mean of all the students so far.
        self.follow(min(1 - 1 / (step + 2), self.config.teacher.momentum))
        return {}

    @torch.no_grad()
    def follow(self, momentum: float) -> None:
        """Eq. 2."""
        torch._foreach_lerp_(self._averaged, self._followed, 1 - momentum)


class IntervalTeacher(Teacher):
    def after_step(self, step: int) -> Values:
        if (step + 1) % self.config.teacher.interval == 0:
            self.follow(self.config.teacher.gamma)
        return {}
