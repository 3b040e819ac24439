"""The labelled datasets of a run as one: its sources, and the labelled part of the target."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from raysegda.config.schema import Config
from raysegda.data.sampling import EvenClassSampler, RareClassSampler, spread
from raysegda.data.training_frames import TrainingFrames

# A sparsely labelled crop weighs up to this many times as much, so that scribbles count.
MAX_SPARSE_WEIGHT = 8.0


class LabelledSet:
    """One dataset, and the samplers that draw from it."""

    def __init__(self, config: Config, frames: TrainingFrames, is_target: bool) -> None:
        self.frames, self.is_target = frames, is_target
        self.class_pixels = frames.dataset.class_pixels_per_image()[frames.rows]
        self.even, rare = EvenClassSampler(self.class_pixels), config.rare_class
        self.rare = RareClassSampler(self.class_pixels, rare) if rare.enabled else None


class LabelledFrames:
    """The frames of all the sets, numbered through."""

    def __init__(self, config: Config, members: Sequence[LabelledSet]) -> None:
        self.members = list(members)
        self.starts = [0, *accumulate(len(member.frames) for member in members)]
        self.shares = _shares(config, self.members)

    def __len__(self) -> int:
        return self.starts[-1]

    def member_at(self, place: float) -> int:
        """The set whose share covers `place`, from 0 to 1."""
        return min(bisect_right(list(accumulate(self.shares)), place), len(self.members) - 1)

    def class_pixels(self) -> np.ndarray:
        """For each frame, scaled so that each set counts as often as it is drawn."""
        counts = [member.class_pixels for member in self.members]
        if len(counts) == 1:
            return counts[0]
        total = sum(own.sum() for own in counts)
        pairs = zip(counts, self.shares, strict=True)
        return np.concatenate([own * (share * total / own.sum()) for own, share in pairs])

    def scored_rows(self) -> list[int]:
        own = [member.frames.scored_rows() for member in self.members]
        rows = [start + row for start, some in zip(self.starts, own, strict=False) for row in some]
        return [rows[index] for index in spread(max(map(len, own)), len(rows))]

    def image(self, row: int) -> np.ndarray:
        frames, own_row = self._located(row)
        return frames.image(own_row)

    def label(self, row: int) -> np.ndarray:
        frames, own_row = self._located(row)
        return frames.label(own_row)

    def _located(self, row: int) -> tuple[TrainingFrames, int]:
        number = bisect_right(self.starts, row) - 1
        return self.members[number].frames, row - self.starts[number]


def _shares(config: Config, members: list[LabelledSet]) -> list[float]:
    """Of the labelled crops. The labelled target, if there is one, comes last."""
    sources = sum(not member.is_target for member in members)
    if not sources:
        return [1.0]
    weights = np.array(config.data.source_weights or [1.0] * sources)
    own = [config.data.labelled_share] * members[-1].is_target
    return [*((1 - sum(own)) * weights / weights.sum()), *own]
