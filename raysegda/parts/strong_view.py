"""DT-ST's student view: a scaled, cropped and flipped part of the teacher's, recoloured."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from raysegda.data.plan import INNER, PADDING
from raysegda.data.tokens import cell_size, grid_of
from raysegda.parts.base import Group, Part, View, on_device
from raysegda.parts.colour import blend_jitter, gaussian_blur, greyed
from raysegda.parts.masking import random_cells

BLUR_SHARE, SIGMA, BLUR_RADIUS = 0.5, (0.1, 2.0), 2
JITTER_SHARE, STRENGTH, HUE_TURNS = 0.9, 0.5, 0.2
CUTOUT_SHARE = 0.25
CELLS_HIGH = 16  # 32 pixels of a 512-pixel crop


class StrongView(Part):
    def prepare(self, group: Group) -> None:
        rng = group.rng("strong view geometry")
        count, _, *sides = group.target.shape
        width, height = self.config.data.crop
        scale = rng.uniform(*self.config.strong_view.scale, (count, 1))
        # In grid_sample's terms, where the teacher's view spans -1 to 1.
        reach = np.array([width, height]) / (scale * sides[::-1])
        centre = rng.uniform(-1, 1, (count, 2)) * np.abs(1 - reach)
        reach[:, 0] *= rng.choice([-1, 1], count)
        affine = np.concatenate([reach[:, :, None] * np.eye(2), centre[:, :, None]], 2)
        grid = F.affine_grid(on_device(affine, group.target), [count, 1, height, width], False)
        region = F.grid_sample(
            group.target_region[:, None].float(), grid, "nearest", "zeros", False
        )
        group.grid, group.valid, group.usable = grid, region[:, 0] != PADDING, region[:, 0] == INNER
        crop = F.grid_sample(group.target.contiguous(), grid, "bilinear", "border", False)
        group.crop = torch.where(group.valid[:, None], crop, self.context.student.mean)
        if group.target_tokens is not None:
            cells = grid_of((height, width), cell_size(self.config.model.token_size))
            grid = F.affine_grid(on_device(affine, group.target), [count, 1, *cells], False)
            group.crop_tokens = F.grid_sample(
                group.target_tokens, grid, "bilinear", "border", False
            )

    def mix(self, group: Group, view: View) -> View:
        rng = group.rng("strong view colour")
        images = view.images.clamp(0, 1).split(1)
        return replace(view, images=torch.cat([self._recolour(image, rng) for image in images]))

    def _recolour(self, image: Tensor, rng: np.random.Generator) -> Tensor:
        blur, jitter, cutout = rng.random(3) < (
            BLUR_SHARE,
            JITTER_SHARE,
            self.config.strong_view.cutout,
        )
        sigma = on_device(rng.uniform(*SIGMA, 1), image)
        amounts, order = on_device(rng.uniform(-1, 1, 4), image), rng.permutation(4)
        hidden = random_cells(image, max(1, image.shape[-2] // CELLS_HIGH), CUTOUT_SHARE, rng)
        if blur:
            image = gaussian_blur(image, sigma, BLUR_RADIUS)
        if jitter:
            image = blend_jitter(image, amounts, order, STRENGTH, HUE_TURNS)
        else:
            image = greyed(image)
        return torch.where(hidden, self.context.student.mean, image) if cutout else image
