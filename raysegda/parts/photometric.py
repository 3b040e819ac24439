"""DACS's colour jitter and blur of the mixed view."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from torch import Tensor

from raysegda.config.schema import MixSettings
from raysegda.parts.base import Group, Part, View, on_device
from raysegda.parts.colour import gaussian_blur, rotate_hue, scale_saturation, with_colours

STRENGTH = 0.2
SIGMA = (0.15, 1.15)
# At the largest σ, the reference's 51 taps differ from these 11 by about 1e-6.
RADIUS = 5

# Kornia 0.5's definitions, which the reference uses: brightness adds, contrast multiplies.
JITTERS: tuple[Callable[[Tensor, Tensor], Tensor], ...] = (
    lambda images, amount: images + amount,
    lambda images, amount: images * (1 + amount),
    lambda images, amount: scale_saturation(images, 1 + amount),
    rotate_hue,
)


def jitter_and_blur(images: Tensor, settings: MixSettings, rng: np.random.Generator) -> Tensor:
    shape = (len(images), 1, 1, 1)
    jitter, blur = rng.random(2) < (settings.jitter, settings.blur)
    amounts = on_device(rng.uniform(-STRENGTH, STRENGTH, (len(JITTERS), *shape)), images)
    order = rng.permutation(len(JITTERS))
    sigma = on_device(rng.uniform(*SIGMA, shape), images)
    images = images.contiguous()
    if jitter:
        colours = images[:, :3].clamp(0, 1)  # Fourier adaptation leaves the range.
        for index in order:
            colours = JITTERS[index](colours, amounts[index]).clamp(0, 1)
        images = with_colours(images, colours)
    return gaussian_blur(images, sigma, RADIUS) if blur else images


class Photometric(Part):
    def mix(self, group: Group, view: View) -> View:
        images = jitter_and_blur(view.images, self.config.mix, group.rng("photometric"))
        return replace(view, images=images)
