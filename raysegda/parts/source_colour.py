"""VFM-UDA++'s strong colour jitter, greyscale and blur of the source images."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from raysegda.parts.base import Group, Part, View, on_device
from raysegda.parts.colour import blend_jitter, gaussian_blur, greyed

JITTER_SHARE, STRENGTH, HUE_TURNS = 0.8, 0.8, 0.4
GREY_SHARE = 0.1
BLUR_SHARE, SIGMA, BLUR_RADIUS = 0.5, (0.15, 3.0), 9


class SourceColour(Part):
    def restyle(self, group: Group, view: View) -> View:
        rng = group.rng("source colour")
        images = [_recolour(image, rng) for image in view.images.clamp(0, 1).split(1)]
        return replace(view, images=torch.cat(images))


def _recolour(image: Tensor, rng: np.random.Generator) -> Tensor:
    jitter, grey, blur = rng.random(3) < (JITTER_SHARE, GREY_SHARE, BLUR_SHARE)
    amounts, order = on_device(rng.uniform(-1, 1, 4), image), rng.permutation(4)
    sigma = on_device(rng.uniform(*SIGMA, 1), image)
    image = blend_jitter(image, amounts, order, STRENGTH, HUE_TURNS) if jitter else image
    image = greyed(image) if grey else image
    return gaussian_blur(image, sigma, BLUR_RADIUS) if blur else image
