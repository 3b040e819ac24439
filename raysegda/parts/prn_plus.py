"""Our variant of PRN, which learns from the network's real mistakes. See docs/methods.md."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raysegda.data.images import VOID
from raysegda.models.heads import Output
from raysegda.models.layers import channels_last, pointwise, resize
from raysegda.parts.base import Context, Group, Part, Values
from raysegda.parts.pixels import nearest, share

WIDTH = 16
# Most labels are right, so one that is this likely to be wrong is far worse than the rest.
NOISY = 0.3
FIRST_NOISE_LOGIT = -4.0


class ResidualDecoder(nn.Module):
    """A correction to the logits, and the logit of their being wrong. At first it changes none."""

    def __init__(self, channels: int, class_count: int) -> None:
        super().__init__()
        self.features = nn.Linear(channels, WIDTH)
        self.probabilities = nn.Conv2d(class_count + 1, WIDTH, 3, padding=1)
        self.around = nn.Conv2d(WIDTH, WIDTH, 3, padding=2, dilation=2)
        self.output = nn.Linear(WIDTH, class_count + 1)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    def forward(self, output: Output) -> tuple[Tensor, Tensor]:
        probabilities = output.logits.contiguous().softmax(1)
        doubt = 1 - probabilities.amax(1, keepdim=True)
        hidden = self.probabilities(channels_last(torch.cat([probabilities, 4 * doubt], 1)))
        features = pointwise(self.features, output.features[-1])
        hidden = F.relu(hidden + resize(features, hidden.shape[-2:]))
        maps = pointwise(self.output, hidden + F.relu(self.around(hidden))).float()
        return maps[:, :-1], maps[:, -1:] + FIRST_NOISE_LOGIT


class PrnPlus(Part):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.decoder = ResidualDecoder(context.student.encoder.channels[-1], len(context.classes))

    def refine(self, output: Output) -> tuple[Tensor, Tensor]:
        """Refined logits, and the pixels that it distrusts."""
        correction, noise = self.decoder(output)
        return output.logits + correction, noise[:, 0].sigmoid() > NOISY

    def label(self, group: Group) -> Values:
        self._relabel(group)
        source = group.source_output
        correction, noise = self.decoder(source)
        labels = nearest(group.source.labels, noise.shape[-2:])
        wrong = (source.logits.max(1).indices != labels).float()
        refined = (source.logits + correction).contiguous()
        mask_loss = F.binary_cross_entropy_with_logits(noise[:, 0], wrong, (labels != VOID).float())
        return {
            "prn_source_ce": F.cross_entropy(
                refined, labels, ignore_index=VOID, reduction="none"
            ).mean(),
            "prn_source_bce": mask_loss,
        }

    @torch.no_grad()
    def _relabel(self, group: Group) -> None:
        correction, noise = map(group.to_crop, self.decoder(group.teacher_output))
        labels, valid = (group.probabilities.log() + correction).max(1).indices, group.valid
        wrong = noise[:, 0].sigmoid()
        group.diagnostics["prn/noisy_share"] = share(wrong > NOISY, valid)
        group.diagnostics["prn/changed_share"] = share(labels != group.teacher_labels, valid)
        group.pseudo.labels = labels.masked_fill(~valid, VOID)
        group.pseudo.weights = group.pseudo.weights * (1 - wrong)
