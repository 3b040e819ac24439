"""DT-ST's dynamic teacher update: follow the student once it has improved on recent batches."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from raysegda.data.seeding import generator
from raysegda.models import distributed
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


class DynamicTeacher(Teacher):
    """Remembers each batch since the last update by its pick, so a checkpoint holds no image."""

    picks: Tensor  # steps × groups × (batch · 4)
    scores: Tensor  # steps × groups: the student's, before it learned from that batch

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        groups, batch = self.config.train.groups, self.config.data.batch
        self.register_buffer("picks", torch.zeros(0, groups, batch * 4, dtype=torch.int64))
        self.register_buffer("scores", torch.zeros(0, groups))
        self._plan = context.plan
        # By step and group: the crops as uint8, and their picks.
        self._images: dict[tuple[int, int], tuple[Tensor, np.ndarray]] = {}
        self._seen: list[tuple[int, np.ndarray, Tensor]] = []

    def prepare(self, group: Group) -> None:
        pixels = (255 * group.target).round().byte().permute(0, 2, 3, 1)
        self._images[group.step, group.index] = pixels, group.target_pick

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
            diagnostics["dtu/interval"] = self.scores.new_tensor(waited)
            self.picks, self.scores = self.picks[:0].clone(), self.scores[:0].clone()
            self._images.clear()
        return diagnostics

    def _remember(self) -> None:
        """Every worker keeps every group's pick and score, so any worker can resume any group."""
        picks, scores = (kept.new_zeros(1, *kept.shape[1:]) for kept in (self.picks, self.scores))
        for index, pick, score in self._seen:
            picks[0, index], scores[0, index] = torch.tensor(pick).flatten(), score
        self._seen.clear()
        self.picks = torch.cat([self.picks, distributed.all_reduce(picks)])
        self.scores = torch.cat([self.scores, distributed.all_reduce(scores)])

    def _gain_rate(self, first_step: int) -> Tensor:
        """The share of remembered batches that the student now scores higher on."""
        gains = self.scores.new_zeros(())
        for age, (picks, scores) in enumerate(zip(self.picks, self.scores, strict=True)):
            for index in distributed.shard(len(scores)):
                if (first_step + age, index) not in self._images:
                    own = picks[index].view(-1, 4).cpu().numpy()
                    crops = np.stack([self._plan.target_again(pick) for pick in own.tolist()])
                    pixels = torch.from_numpy(crops).to(gains.device)
                    self._images[first_step + age, index] = pixels, own
                gains += self._score(first_step + age, index) > scores[index]
        return distributed.all_reduce(gains) / self.scores.numel()

    @torch.no_grad()
    def _score(self, step: int, index: int) -> Tensor:
        student, (crops, picks) = self.context.student, self._images[step, index]
        tokens = self.context.crop_tokens("target", picks)
        with evaluating(student), self.context.autocast():
            logits = student(as_images(crops), tokens).logits
        pixels = logits.permute(0, 2, 3, 1).flatten(0, 2)
        if self.config.teacher.score == "entropy":
            return certainty(pixels.softmax(1))
        rng = generator(self.config.seed, step, index, "snd")
        positions = rng.choice(len(pixels), min(SND_PIXELS, len(pixels)), replace=False)
        with torch.autocast(pixels.device.type, enabled=False):
            return neighbourhood_density(pixels[torch.from_numpy(positions)].softmax(1))
