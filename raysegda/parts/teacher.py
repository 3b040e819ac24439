"""The teacher: a moving average of the student that predicts on the clean target."""

from copy import deepcopy

import torch
from torch import nn

from raysegda.parts.base import Context, Group, Losses, Part


class Teacher(Part):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.network = deepcopy(context.student).requires_grad_(False).eval()
        # As in DAFormer: no dropout, but BatchNorm on the target batch's own statistics.
        for copy, original in zip(self.network.modules(), context.student.modules(), strict=True):
            if isinstance(copy, nn.BatchNorm2d):
                copy.train(original.training)
        self._averaged = list(self.network.parameters())
        self._followed = list(context.student.parameters())

    @torch.no_grad()
    def label(self, group: Group) -> Losses:
        group.teacher_output = self.network(group.target)
        return {}

    def after_step(self, step: int) -> None:
        # Until the cap binds, this is the plain mean of all the students so far.
        self.follow(min(1 - 1 / (step + 2), self.config.teacher.momentum))

    @torch.no_grad()
    def follow(self, momentum: float) -> None:
        """Eq. 2."""
        torch._foreach_lerp_(self._averaged, self._followed, 1 - momentum)
