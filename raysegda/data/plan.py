"""The sample plan: the crops of any step, computed without the steps before it."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import cv2
import numpy as np

from raysegda.config.parts import uses_target
from raysegda.config.schema import Config
from raysegda.data.crops import Window
from raysegda.data.dataset import Dataset
from raysegda.data.frames import Frames
from raysegda.data.images import VOID, Box, resize_mask
from raysegda.data.labelled import MAX_SPARSE_WEIGHT, LabelledFrames, LabelledSet
from raysegda.data.masks import value_counts
from raysegda.data.sampling import training_rows
from raysegda.data.seeding import generator
from raysegda.data.sensors import intakes, labelled_alike, main_key
from raysegda.data.tokens import cell_size
from raysegda.data.training_frames import TrainingFrames

CROP_REDRAWS = 10
# ImageNet's mean colour, which most encoders normalise to zero.
PAD_COLOUR = (124, 116, 104)
# The values of target_region.
PADDING, MARGIN, INNER = 0, 1, 2
# Of the pixels of one class in one frame, crops are centred on at most this many.
MAX_CENTRES = 512

# Arrays whose first axis is the sample: source, source_label, source_weight, source_pick, target,
# target_region and target_pick. A pick is a crop's row, top, left and flip.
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
        opened = {
            key: self.dataset(key.removeprefix("data."))
            for key in data.locations
            if key != "data.val"
        }
        self._datasets = {key: dataset for key, dataset in opened.items() if dataset is not None}
        found = intakes(config, self._datasets)
        self.intake, self._intakes = found[main_key(found)], labelled_alike(found)
        self.source = self._labelled()
        self.target = self._frames("data.target", data.target_size, data.target_images)
        self._centres = lru_cache(4096)(self._find_centres)
        if self.source:
            self.class_pixels = self.source.class_pixels()

    def dataset(self, role: str) -> Dataset | None:
        key = f"data.{role}"
        location, fingerprint = self.config.data.locations.get(key), self.fingerprints.get(key)
        return (
            Dataset(location, fingerprint=fingerprint, classes=self.classes) if location else None
        )

    def _frames(self, key: str, box: Box | None, count: int | None) -> TrainingFrames | None:
        if (dataset := self._datasets.get(key)) is None:
            return None
        rows = training_rows(dataset, count, by_class=key != "data.target")
        frozen = self.config.model.frozen_encoder
        return TrainingFrames(dataset, box, rows, frozen, self._intakes[key])

    def _labelled(self) -> LabelledFrames | None:
        data = self.config.data
        boxes = dict.fromkeys(data.sources, data.source_size) | {"data.labelled": data.target_size}
        members = [
            LabelledSet(self.config, frames, is_target=key == "data.labelled")
            for key, box in boxes.items()
            if (frames := self._frames(key, box, data.source_images))
        ]
        return LabelledFrames(self.config, members) if members else None

    @property
    def pixel_bytes(self) -> int:
        """Of a crop, at most, with its label."""
        are_floats = any(intake.low for intake in self._intakes.values())
        return len(self.intake.order) * (4 if are_floats else 1) + 1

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
            number = self._member(self.source, step, slot)
            sample |= self._source(self.source, number, generator(seed, step, slot, "source"))
        if self.target and self._draws_target:
            sample |= self._target(self.target, generator(seed, step, slot, "target"))
        return sample

    def _member(self, labelled: LabelledFrames, step: int, slot: int) -> int:
        """Systematic sampling: every group has each set as near to its share as can be."""
        if len(labelled.members) == 1:
            return 0
        size = self.config.data.batch
        offset = generator(self.config.seed, step, slot // size, "sets").random()
        return labelled.member_at((slot % size + offset) / size)

    def _source(self, labelled: LabelledFrames, number: int, rng: np.random.Generator) -> Batch:
        data, member, start = self.config.data, labelled.members[number], labelled.starts[number]
        row, wanted = int(rng.integers(len(member.frames))), None
        centred = bool(data.oversample) and rng.random() < data.oversample
        if sampler := member.even if centred else member.rare:
            row, wanted = sampler.draw(rng)
        flip, size = rng.random() < 0.5, self._source_size(rng)
        label = labelled.label(start + row)
        window = None if centred else self._drawn_window(label, size, wanted, rng)
        if member.is_target and window and (window.view(label) == VOID).all():
            window, (row, wanted) = None, member.even.draw(rng)
            label = labelled.label(start + row)
        if window is None:
            centres = self._centres(start + row, wanted)
            window = Window.around(label, size, centres[rng.integers(len(centres))], rng)
        window = self._aligned(window, label)
        image = window.cut(labelled.image(start + row), flip, PAD_COLOUR)
        label, weight = window.cut(label, flip, VOID), 1.0
        if size != data.crop:
            image, label = cv2.resize(image, data.crop), resize_mask(label, data.crop)
        if member.is_target:
            labelled_pixels = int(np.count_nonzero(label != VOID))
            weight = min(label.size / max(labelled_pixels, 1), MAX_SPARSE_WEIGHT)
        return {
            "source": image,
            "source_label": label,
            "source_weight": np.array(weight, np.float32),
            "source_pick": np.array([start + row, window.top, window.left, flip]),
        }

    def _source_size(self, rng: np.random.Generator) -> Box:
        """Of the window that becomes a crop."""
        (low, high), (width, height) = self.config.source.scale, self.config.data.crop
        scale = low if low == high else rng.uniform(low, high)
        return max(round(width / scale), 1), max(round(height / scale), 1)

    def _drawn_window(
        self, label: np.ndarray, size: Box, wanted: int | None, rng: np.random.Generator
    ) -> Window | None:
        """Redraws look at the label alone. None if `wanted` is too small to be hit by chance."""
        rare = self.config.rare_class
        for _ in range(1 + CROP_REDRAWS):
            window = self._varied_window(label, size, rng)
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

    def _varied_window(self, label: np.ndarray, size: Box, rng: np.random.Generator) -> Window:
        limit = self.config.data.max_class_share
        for _ in range(1 + CROP_REDRAWS):
            window = Window.draw(label, size, rng)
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
