"""The teacher: a moving average of the student that predicts on the clean target."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from raysegda.data.images import VOID
from raysegda.parts.base import Context, Group, Part, Values

WAITING_MOMENTUM = 0.99


class Teacher(Part):
    """Follows the student after every step."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.network = deepcopy(context.student).requires_grad_(False).eval()
        # As in DAFormer: no dropout, but BatchNorm, unless frozen, on the batch's own statistics.
        for copy, original in zip(self.network.modules(), context.student.modules(), strict=True):
            if isinstance(copy, nn.BatchNorm2d):
                copy.training = original.training
        # A frozen encoder is shared, and has nothing to follow.
        pairs = zip(self.network.parameters(), context.student.parameters(), strict=True)
        own = [(copy, original) for copy, original in pairs if copy is not original]
        self._averaged: list[Tensor] = [copy for copy, _ in own]
        self._followed: list[Tensor] = [original for _, original in own]

    def while_waiting(self, step: int) -> None:
        """It starts as an average: any one student has some class far too often or too seldom."""
        self.follow(min(1 - 1 / (step + 2), WAITING_MOMENTUM))
        for own, students in zip(
            self.network.buffers(), self.context.student.buffers(), strict=True
        ):
            own.copy_(students)

    @torch.no_grad()
    def label(self, group: Group) -> Values:
        images, tokens = group.target, group.target_tokens
        group.teacher_output = self.network(images, tokens)
        group.probabilities = self._probabilities(group, group.teacher_output.logits)
        if self.config.teacher.flip:
            mirrored = self.network(images.flip(3), None if tokens is None else tokens.flip(3))
            group.probabilities.lerp_(self._probabilities(group, mirrored.logits.flip(3)), 0.5)
        group.confidence, labels = group.probabilities.max(1)  # Eq. 3
        group.teacher_labels = labels.masked_fill(~group.valid, VOID)
        return {}

    def _probabilities(self, group: Group, logits: Tensor) -> Tensor:
        if group.class_bias is not None:
            logits = logits + group.class_bias[:, None, None]
        return group.to_crop(logits).contiguous().softmax(1)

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
        if (step + 1 - self.config.source_steps) % self.config.teacher.interval == 0:
            self.follow(self.config.teacher.gamma)
        return {}
