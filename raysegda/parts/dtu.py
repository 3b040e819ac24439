"""DT-ST's dynamic teacher update: follow the student once it has improved on recent batches."""

from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from raysegda.data.seeding import generator
from raysegda.models import distributed
from raysegda.models.copying import sent
from raysegda.models.detail import DetailHead
from raysegda.models.layers import as_images
from raysegda.parts.base import Context, Group, Values, evaluating
from raysegda.parts.teacher import Teacher

FIRST_CHECK, CHECK_EVERY = 9, 3
SND_PIXELS, SND_TEMPERATURE = 100, 0.05


def neighbourhood_density(probabilities: Tensor) -> Tensor:
    """SND: the mean entropy of each pixel's similarities to the others. P×K in."""
    unit = F.normalize(probabilities, dim=1)
    neighbours = (unit @ unit.T / SND_TEMPERATURE).softmax(1)
    return -(neighbours * (neighbours + 1e-5).log()).sum(1).mean()


def certainty(probabilities: Tensor) -> Tensor:
    """One minus the mean entropy, so that a higher score is a gain here too. P×K in."""
    return 1 - torch.special.entr(probabilities).sum(1).mean()


def neighbourhoods(tokens: Tensor, positions: np.ndarray) -> Tensor:
    """P×3×3×C: the tokens around P of N×C×h×w's cells. The edges repeat, as in the head."""
    count, _, height, width = tokens.shape
    image, y, x = np.unravel_index(positions[:, None, None], (count, height, width))
    steps = np.arange(-1, 2)
    y, x = (y + steps[:, None]).clip(0, height - 1), (x + steps).clip(0, width - 1)
    rows = sent(((image * height + y) * width + x).ravel(), tokens.device)
    return tokens.permute(0, 2, 3, 1).flatten(0, 2).index_select(0, rows).unflatten(0, (-1, 3, 3))


def centre_logits(head: DetailHead, around: Tensor) -> Tensor:
    """P×K: the head's coarse logits in the middle of each of the `neighbourhoods`."""
    assert head.blend.bias is not None
    hidden = F.gelu(head.embed(around))
    blended = (hidden * head.blend.weight[:, 0].permute(1, 2, 0)).sum((1, 2))
    return head.classifier(hidden[:, 1, 1] + blended + head.blend.bias).float()


class DynamicTeacher(Teacher):
    """Remembers each batch since the last update by its pick, so a checkpoint holds no image.

    A batch is scored up to nine times a step. On a frozen encoder, where that would be most of
    the work, the score reads the coarse logits of the drawn cells, and nothing else is computed.
    """

    picks: Tensor  # steps × groups × (batch · 4)
    scores: Tensor  # steps × groups: the student's, before it learned from that batch

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        groups, batch = self.config.train.groups, self.config.data.batch
        self.register_buffer("picks", torch.zeros(0, groups, batch * 4, dtype=torch.int64))
        self.register_buffer("scores", torch.zeros(0, groups))
        self._plan = context.plan
        self._frozen = self.config.model.frozen_encoder
        # By step and group: the crops as uint8, or the tokens around the cells to be scored.
        self._inputs: dict[tuple[int, int], Tensor] = {}
        self._seen: list[tuple[int, np.ndarray, Tensor]] = []

    def prepare(self, group: Group) -> None:
        key = group.step, group.index
        if group.target_tokens is None:
            pixels = group.target.permute(0, 2, 3, 1)
            self._inputs[key] = pixels if self._plan.intake.low else (255 * pixels).round().byte()
        else:
            self._inputs[key] = self._drawn_tokens(group.target_tokens, *key)

    def label(self, group: Group) -> Values:
        self._seen.append((group.index, group.target_pick, self._score(group.step, group.index)))
        return super().label(group)

    def after_step(self, step: int) -> Values:
        self._remember()
        waited, diagnostics = len(self.scores), {}
        due = waited >= self.config.teacher.max_interval
        if not due and waited >= FIRST_CHECK and waited % CHECK_EVERY == 0:
            diagnostics["dtu/gain_rate"] = self._gain_rate(step + 1 - waited)
            due = bool(diagnostics["dtu/gain_rate"] > 0.5)
        if due:
            self.follow(self.config.teacher.gamma)
            diagnostics["dtu/interval"] = self.scores.new_full((), waited)
            self.picks, self.scores = self.picks[:0].clone(), self.scores[:0].clone()
            self._inputs.clear()
        return diagnostics

    def _remember(self) -> None:
        """Every worker keeps every group's pick and score, so any worker can resume any group."""
        picks, scores = (kept.new_zeros(1, *kept.shape[1:]) for kept in (self.picks, self.scores))
        for index, pick, score in self._seen:
            picks[0, index], scores[0, index] = sent(pick.flatten(), picks.device), score
        self._seen.clear()
        self.picks = torch.cat([self.picks, distributed.all_reduce(picks)])
        self.scores = torch.cat([self.scores, distributed.all_reduce(scores)])

    def _gain_rate(self, first_step: int) -> Tensor:
        """The share of remembered batches that the student now scores higher on."""
        gains = self.scores.new_zeros(())
        for age, (picks, scores) in enumerate(zip(self.picks, self.scores, strict=True)):
            for index in distributed.shard(len(scores)):
                key = first_step + age, index
                if key not in self._inputs:
                    self._inputs[key] = self._read_again(picks[index].view(-1, 4), *key)
                gains += self._score(*key) > scores[index]
        return distributed.all_reduce(gains) / self.scores.numel()

    def _read_again(self, picks: Tensor, step: int, index: int) -> Tensor:
        """After a resume."""
        own = picks.cpu().numpy()
        if (tokens := self.context.crop_tokens("target", own)) is not None:
            return self._drawn_tokens(tokens, step, index)
        crops = np.stack([self._plan.target_again(pick) for pick in own.tolist()])
        return sent(crops, picks.device)

    def _positions(self, count: int, step: int, index: int) -> np.ndarray:
        rng = generator(self.config.seed, step, index, "snd")
        return rng.choice(count, min(SND_PIXELS, count), replace=False)

    def _drawn_tokens(self, tokens: Tensor, step: int, index: int) -> Tensor:
        positions = self._positions(tokens[:, 0].numel(), step, index)
        return neighbourhoods(tokens, positions).to(self.context.dtype)

    @torch.no_grad()
    def _score(self, step: int, index: int) -> Tensor:
        student, inputs = self.context.student, self._inputs[step, index]
        snd = self.config.teacher.score == "snd"
        with self.context.autocast():
            if self._frozen:
                logits = centre_logits(cast(DetailHead, student.head), inputs)
            else:
                with evaluating(student):
                    logits = student(as_images(inputs)).logits.permute(0, 2, 3, 1).flatten(0, 2)
                if snd:
                    logits = logits[sent(self._positions(len(logits), step, index), logits.device)]
        with torch.autocast(logits.device.type, enabled=False):
            return (neighbourhood_density if snd else certainty)(logits.softmax(1))
