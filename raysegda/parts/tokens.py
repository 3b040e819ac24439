"""A frozen encoder's tokens for the crops of a step, cut out of those of the whole frames."""

import math
import time
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from raysegda.data.images import Box
from raysegda.data.labelled import LabelledFrames
from raysegda.data.tokens import grid_of
from raysegda.data.training_frames import TrainingFrames
from raysegda.models.copying import sent
from raysegda.models.tokenised import TokenCache
from raysegda.storage.retry import WAITS

QUIET_SECONDS = 3


class FrameTokens:
    def __init__(self, cache: TokenCache, frames: TrainingFrames | LabelledFrames) -> None:
        self.cache, self.frames = cache, frames
        self._known: dict[int, tuple[str, tuple[int, ...]]] = {}  # each entry and frame size

    def compute(self, role: str, trained_on: bool) -> None:
        """In any order, so that workers and trials that start together share the work."""
        rows = list(range(len(self.frames))) if trained_on else self.frames.scored_rows()
        quiet_until = time.monotonic() + QUIET_SECONDS
        for row in np.random.default_rng().permutation(rows).tolist():
            self.of_frame(row)
            if time.monotonic() > quiet_until:
                WAITS.warning(f"Encoding {len(rows):,} {role} images, once for all trials.")
                quiet_until = math.inf

    def _entry(self, row: int) -> tuple[str, tuple[int, ...]]:
        if row not in self._known:
            frame = self.frames.image(row)
            self._known[row] = self.cache.name_of(frame), frame.shape[:2]
        return self._known[row]

    def of_frame(self, row: int) -> np.ndarray:
        """h×w×C."""
        return self.cache.read(self._entry(row)[0], partial(self.frames.image, row))

    def of_crops(self, picks: Sequence[Sequence[int]], size: Box) -> Tensor:
        """N×C×h×w, for the sample plan's picks."""
        crops = torch.stack([self._of_crop(size, *pick) for pick in picks])
        return sent(crops, self.cache.network.mean.device).permute(0, 3, 1, 2)

    def of_pasted(self, row: int, origins: np.ndarray, cells: Sequence[int]) -> Tensor:
        """C×h×w: for each cell, the token under one of the pixels that were pasted into it."""
        tokens, (height, width) = self.of_frame(row), self._entry(row)[1]
        one = F.adaptive_max_pool2d(torch.from_numpy(origins)[None].double(), tuple(cells))
        y, x = np.divmod(one[0].long().numpy(), width)
        under = tokens[y * tokens.shape[0] // height, x * tokens.shape[1] // width]
        return torch.from_numpy(under).permute(2, 0, 1)

    def _of_crop(self, size: Box, row: int, top: int, left: int, flip: int) -> Tensor:
        tokens, (height, width) = self.of_frame(row), self._entry(row)[1]
        down, across = (
            (np.arange(count) + 0.5) * side / count
            for count, side in zip(
                grid_of(size[::-1], self.cache.network.cell), size[::-1], strict=True
            )
        )
        across = min(size[0], width - left) - across if flip else across
        rows, row_weights = _interpolation((top + down) / height, tokens.shape[0])
        columns, column_weights = _interpolation((left + across) / width, tokens.shape[1])
        near = torch.from_numpy(tokens[rows, columns].copy()).float()
        return column_weights @ (row_weights @ near.flatten(1)).unflatten(1, near.shape[1:])


def _interpolation(places: np.ndarray, count: int) -> tuple[slice, Tensor]:
    """The tokens around `places`, from 0 to 1 along a side, and their linear weights for each."""
    positions = (places * count - 0.5).clip(0, count - 1)
    first, last = int(positions.min()), int(np.ceil(positions.max()))
    weights = (1 - np.abs(positions[:, None] - np.arange(first, last + 1))).clip(min=0)
    return slice(first, last + 1), torch.from_numpy(weights.astype(np.float32))


def blend(tokens: Tensor | None, others: Tensor | float | None, mask: Tensor) -> Tensor | None:
    """Each cell takes `others` by the share of its pixels in `mask`, which is N×1×H×W."""
    if tokens is None or others is None:
        return None
    share = F.adaptive_avg_pool2d(mask.float(), (tokens.shape[2], tokens.shape[3]))
    return tokens + share * (others - tokens)
