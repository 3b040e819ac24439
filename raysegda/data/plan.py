"""The sample plan: the crops of any step, computed without the steps before it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import cv2
import numpy as np

from raysegda.config.parts import uses_target
from raysegda.config.schema import Config
from raysegda.data.dataset import Dataset
from raysegda.data.frames import Frames
from raysegda.data.images import VOID, Box
from raysegda.data.masks import value_counts
from raysegda.data.sampling import RareClassSampler
from raysegda.data.seeding import generator

CROP_REDRAWS = 10
# ImageNet's mean colour, which is zero once normalised.
PAD_COLOUR = (124, 116, 104)

# The values of target_region.
PADDING, MARGIN, INNER = 0, 1, 2

# Arrays whose first axis is the sample: source, source_label, target, target_region, target_pick.
Batch = dict[str, np.ndarray]


@dataclass(frozen=True)
class Window:
    top: int
    left: int
    size: Box

    @classmethod
    def draw(cls, frame: np.ndarray, size: Box, rng: np.random.Generator) -> "Window":
        top = rng.integers(max(frame.shape[0] - size[1], 0) + 1)
        left = rng.integers(max(frame.shape[1] - size[0], 0) + 1)
        return cls(int(top), int(left), size)

    def view(self, frame: np.ndarray) -> np.ndarray:
        return frame[self.top : self.top + self.size[1], self.left : self.left + self.size[0]]

    def cut(self, frame: np.ndarray, flip: bool, fill: Any) -> np.ndarray:
        """Crop, flip, then pad below and to the right."""
        view = self.view(frame)
        below, right = self.size[1] - view.shape[0], self.size[0] - view.shape[1]
        view = cv2.flip(view, 1) if flip else view
        return cv2.copyMakeBorder(view, 0, below, 0, right, cv2.BORDER_CONSTANT, value=fill)


class SamplePlan:
    """`fingerprints` are the experiment's, and hold each dataset to its content.

    `target_weights` are the target images' probabilities, if a part has changed them.
    """

    def __init__(
        self,
        config: Config,
        fingerprints: Mapping[str, str] | None = None,
        target_weights: Sequence[float] | None = None,
    ) -> None:
        self.config, self.fingerprints = config, dict(fingerprints or {})
        self.target_weights = None if target_weights is None else np.asarray(target_weights)
        data = config.data
        source, target = self.dataset("source"), self.dataset("target")
        self.source = Frames(source, data.source_size) if source else None
        self.target = Frames(target, data.target_size) if target else None
        self._draws_target, self.rare_classes = uses_target(config), None
        if self.source and config.rare_class.enabled:
            counts = self.source.dataset.class_pixels_per_image()
            self.rare_classes = RareClassSampler(counts, config.rare_class)

    def dataset(self, role: str) -> Dataset | None:
        location, fingerprint = (
            getattr(self.config.data, role),
            self.fingerprints.get(f"data.{role}"),
        )
        return Dataset(location, fingerprint=fingerprint) if location else None

    def __reduce__(self) -> tuple[Any, ...]:
        """A reader process opens the datasets once, however many blocks it is sent."""
        weights = None if self.target_weights is None else tuple(self.target_weights)
        return _restored, (self.config.model_dump_json(), tuple(self.fingerprints.items()), weights)

    def batch(self, step: int, groups: Sequence[int]) -> Batch:
        """The crops of the given groups, in order. They do not depend on who asks."""
        size = self.config.data.batch
        slots = [group * size + member for group in groups for member in range(size)]
        samples = [self._sample(step, slot) for slot in slots]
        return {key: np.stack([sample[key] for sample in samples]) for key in samples[0]}

    def _sample(self, step: int, slot: int) -> Batch:
        sample: Batch = {}
        seed = self.config.seed
        if self.source:
            sample |= self._source(self.source, generator(seed, step, slot, "source"))
        if self.target and self._draws_target:
            sample |= self._target(self.target, generator(seed, step, slot, "target"))
        return sample

    def _source(self, frames: Frames, rng: np.random.Generator) -> Batch:
        row, wanted = int(rng.integers(len(frames))), None
        if self.rare_classes:
            row, wanted = self.rare_classes.draw(rng)
        flip = rng.random() < 0.5
        label = frames.label(row)
        enough = self.config.rare_class.min_crop_pixels
        # Redraws look at the label alone, so the image is decoded once.
        for _ in range(1 + CROP_REDRAWS):
            window = self._varied_window(label, rng)
            if wanted is None or np.count_nonzero(window.view(label) == wanted) > enough:
                break
        return {
            "source": window.cut(frames.image(row), flip, PAD_COLOUR),
            "source_label": window.cut(label, flip, VOID),
        }

    def _varied_window(self, label: np.ndarray, rng: np.random.Generator) -> Window:
        limit = self.config.data.max_class_share
        for _ in range(1 + CROP_REDRAWS):
            window = Window.draw(label, self.config.data.crop, rng)
            if limit == 1:
                break
            counts = value_counts(window.view(label))[:VOID]
            if counts.max() < limit * counts.sum():
                break
        return window

    def _target(self, frames: Frames, rng: np.random.Generator) -> Batch:
        row = int(rng.choice(len(frames), p=self.target_weights))
        # The strong view flips for the student alone.
        flip = rng.random() < 0.5 and not self.config.strong_view.enabled
        frame = frames.image(row)
        window = Window.draw(frame, self.config.data.teacher_crop, rng)
        return {
            "target": window.cut(frame, flip, PAD_COLOUR),
            "target_region": self._region(frame, window, flip),
            "target_pick": np.array([row, window.top, window.left, flip]),
        }

    def target_frame(self, row: int) -> np.ndarray:
        assert self.target is not None
        return self.target.image(row)

    def target_again(self, pick: Sequence[int]) -> np.ndarray:
        """The crop that came with this `target_pick`."""
        row, top, left, flip = pick
        window = Window(top, left, self.config.data.teacher_crop)
        return window.cut(self.target_frame(row), bool(flip), PAD_COLOUR)

    def _region(self, frame: np.ndarray, window: Window, flip: bool) -> np.ndarray:
        settings = self.config.pseudo
        region = np.full(frame.shape[:2], MARGIN, np.uint8)
        area = region if settings.margins_of == "frame" else window.view(region)
        shares = settings.margins if settings.ignore_margins else [0] * 4
        height, width = area.shape
        top, bottom, left, right = (
            np.multiply(shares, [height] * 2 + [width] * 2).round().astype(int)
        )
        area[top : height - bottom, left : width - right] = INNER
        return window.cut(region, flip, PADDING)


@lru_cache(maxsize=8)
def _restored(
    config: str, fingerprints: tuple[tuple[str, str], ...], weights: tuple[float, ...] | None
) -> SamplePlan:
    return SamplePlan(Config.model_validate_json(config), dict(fingerprints), weights)
