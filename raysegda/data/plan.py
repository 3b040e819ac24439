"""The sample plan: the crops of any step, computed without the steps before it."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from raysegda.config.parts import uses_target
from raysegda.config.schema import Config
from raysegda.data.crops import Window
from raysegda.data.dataset import Dataset
from raysegda.data.frames import Frames
from raysegda.data.images import VOID, Box
from raysegda.data.masks import value_counts
from raysegda.data.sampling import EvenClassSampler, RareClassSampler, training_rows
from raysegda.data.seeding import generator
from raysegda.data.tokens import cell_size
from raysegda.data.training_frames import TrainingFrames

CROP_REDRAWS = 10
# ImageNet's mean colour, which most encoders normalise to zero.
PAD_COLOUR = (124, 116, 104)
# The values of target_region.
PADDING, MARGIN, INNER = 0, 1, 2
# Of the pixels of one class in one frame, crops are centred on at most this many.
MAX_CENTRES = 512

# Arrays whose first axis is the sample: source, source_label, source_pick, target, target_region
# and target_pick. A pick is a crop's row, top, left and flip.
Batch = dict[str, np.ndarray]


class SamplePlan:
    """`fingerprints` hold each dataset to the experiment's content, and `classes` to its order.

    `target_weights` are the target images' probabilities, if a part has changed them.
    """

    def __init__(
        self,
        config: Config,
        fingerprints: Mapping[str, str] | None = None,
        classes: Sequence[str] | None = None,
        target_weights: Sequence[float] | None = None,
    ) -> None:
        self.config, self.fingerprints = config, dict(fingerprints or {})
        self.classes = tuple(classes) if classes else None
        self.target_weights = None if target_weights is None else np.asarray(target_weights)
        data, self._draws_target = config.data, uses_target(config)
        self.source = self._frames("source", data.source_size, data.source_images)
        self.target = self._frames("target", data.target_size, data.target_images)
        self._centres = lru_cache(4096)(self._find_centres)
        if self.source:
            self.class_pixels = self.source.dataset.class_pixels_per_image()[self.source.rows]
            self._even = EvenClassSampler(self.class_pixels)
            rare = config.rare_class
            self._rare = RareClassSampler(self.class_pixels, rare) if rare.enabled else None

    def dataset(self, role: str) -> Dataset | None:
        location = getattr(self.config.data, role)
        fingerprint = self.fingerprints.get(f"data.{role}")
        return (
            Dataset(location, fingerprint=fingerprint, classes=self.classes) if location else None
        )

    def _frames(self, role: str, box: Box | None, count: int | None) -> TrainingFrames | None:
        if (dataset := self.dataset(role)) is None:
            return None
        rows = training_rows(dataset, count, by_class=role == "source")
        return TrainingFrames(dataset, box, rows, mapped=self.config.model.frozen_encoder)

    def __reduce__(self) -> tuple[Any, ...]:
        """A reader process opens the datasets once, however many blocks it is sent."""
        weights = None if self.target_weights is None else tuple(self.target_weights)
        config, fingerprints = self.config.model_dump_json(), tuple(self.fingerprints.items())
        return _restored, (config, fingerprints, self.classes, weights)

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
        data, row, wanted = self.config.data, int(rng.integers(len(frames))), None
        centred = bool(data.oversample) and rng.random() < data.oversample
        if sampler := self._even if centred else self._rare:
            row, wanted = sampler.draw(rng)
        flip = rng.random() < 0.5
        label = frames.label(row)
        window = None if centred else self._drawn_window(label, wanted, rng)
        if window is None:
            centres = self._centres(row, wanted)
            window = Window.around(label, data.crop, centres[rng.integers(len(centres))], rng)
        window = self._aligned(window, label)
        return {
            "source": window.cut(frames.image(row), flip, PAD_COLOUR),
            "source_label": window.cut(label, flip, VOID),
            "source_pick": np.array([row, window.top, window.left, flip]),
        }

    def _drawn_window(
        self, label: np.ndarray, wanted: int | None, rng: np.random.Generator
    ) -> Window | None:
        """Redraws look at the label alone. None if `wanted` is too small to be hit by chance."""
        rare = self.config.rare_class
        for _ in range(1 + CROP_REDRAWS):
            window = self._varied_window(label, rng)
            shown = wanted is None or np.count_nonzero(window.view(label) == wanted)
            if wanted is None or shown > rare.min_crop_pixels:
                return window
        # The published rule, which passes over small objects, keeps the last draw.
        return window if rare.min_pixels else None

    def _find_centres(self, row: int, wanted: int) -> np.ndarray:
        assert self.source is not None
        label = self.source.label(row)
        # A speck may not have survived the resizing.
        places = np.flatnonzero(label == wanted) if (label == wanted).any() else np.array([0])
        kept = places[:: -(-len(places) // MAX_CENTRES)]
        return np.stack(np.unravel_index(kept, label.shape), 1).astype(np.int32)

    def _aligned(self, window: Window, frame: np.ndarray) -> Window:
        model = self.config.model
        return (
            window.on_grid(frame, cell_size(model.token_size)) if model.frozen_encoder else window
        )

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
        window = self._aligned(Window.draw(frame, self.config.data.teacher_crop, rng), frame)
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
        if not (settings.ignore_margins and any(settings.margins)):
            inner = np.full(window.view(frame).shape[:2], INNER, np.uint8)
            return Window(0, 0, window.size).cut(inner, False, PADDING)
        region = np.full(frame.shape[:2], MARGIN, np.uint8)
        area = region if settings.margins_of == "frame" else window.view(region)
        height, width = area.shape
        top, bottom, left, right = (
            np.multiply(settings.margins, [height] * 2 + [width] * 2).round().astype(int)
        )
        area[top : height - bottom, left : width - right] = INNER
        return window.cut(region, flip, PADDING)


@lru_cache(maxsize=8)
def _restored(config: str, fingerprints: tuple[tuple[str, str], ...], *rest: Any) -> SamplePlan:
    return SamplePlan(Config.model_validate_json(config), dict(fingerprints), *rest)
