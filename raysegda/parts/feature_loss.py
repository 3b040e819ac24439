"""VFM-UDA++'s feature loss: the student's features must still predict a frozen DINOv2's tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raysegda.models.encoders.dinov2 import PATCH, STRIDE, Dinov2Tokens
from raysegda.models.layers import resize
from raysegda.parts.base import Context, Group, Part, Values, on_device
from raysegda.parts.colour import blend_jitter

COSINE_SHARE = 0.9
JITTER_SHARE, STRENGTH, HUE_TURNS = 0.9, 0.5, 18 / 360
BRIGHTNESS = 32 / 255


def feature_loss(predicted: Tensor, reference: Tensor) -> Tensor:
    distance = F.smooth_l1_loss(predicted, reference)
    return distance.lerp(1 - F.cosine_similarity(predicted, reference).mean(), COSINE_SHARE)


class FeatureLoss(Part):
    """A pass of its own on each domain, as the mixed and masked views are not whole images."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # A file of weights is the student's, so the reference is then the published one.
        reference = Dinov2Tokens(
            bool(self.config.model.pretrained), self.config.feature_loss.encoder
        )
        # Not a submodule, which keeps these fixed weights out of every checkpoint.
        self._frozen = (reference.requires_grad_(False).eval().to(context.student.mean.device),)
        width = context.student.encoder.channels[-1]
        self.project = nn.Sequential(
            nn.Linear(width, 4 * width),
            nn.LayerNorm(4 * width),
            nn.GELU(),
            nn.Linear(4 * width, reference.channels[-1]),
        )

    def fixed_networks(self) -> list[nn.Module]:
        return list(self._frozen)

    def label(self, group: Group) -> Values:
        domains = {"source": group.source.images, "target": group.crop}
        weight = self.config.feature_loss.weight
        return {
            f"feature_{name}": weight * self._loss(group, name, images)
            for name, images in domains.items()
        }

    def _loss(self, group: Group, domain: str, images: Tensor) -> Tensor:
        student, rng = self.context.student, group.rng(f"feature loss {domain}")
        with torch.no_grad():
            size = [PATCH * -(-side // STRIDE) for side in images.shape[-2:]]
            reference = self._frozen[0](resize(student.normalise(images), size))[-1]
        amounts = rng.uniform(-1, 1, (4, len(images), 1, 1, 1))
        amounts *= rng.random((len(images), 1, 1, 1)) < JITTER_SHARE
        amounts[0] *= BRIGHTNESS / STRENGTH
        jitter = on_device(amounts, images), rng.permutation(4), STRENGTH, HUE_TURNS
        group.seed_torch(f"feature loss {domain} dropout")
        features = student.encoder(student.encoder_input(blend_jitter(images.clamp(0, 1), *jitter)))
        predicted = self.project(features[-1].permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return feature_loss(resize(predicted, reference.shape[-2:]).float(), reference.float())
