"""A trained model as the teacher. It labels each frame once, and its labels serve as a source's."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import cv2
import numpy as np
import torch
from torch import Tensor

from raysegda.config.inference import Inference
from raysegda.data.arrays import cached_array
from raysegda.data.crops import Window
from raysegda.data.images import VOID, resize_mask
from raysegda.data.masks import value_counts
from raysegda.data.plan import INNER
from raysegda.data.sampling import EvenClassSampler
from raysegda.models.copying import sent
from raysegda.models.interface import Model
from raysegda.models.layers import as_images
from raysegda.models.losses import class_weights
from raysegda.models.stored import model_file
from raysegda.models.suiting import Reading, suited_to
from raysegda.models.trained import TrainedModel, place
from raysegda.parts.base import Context, Group, Part, Phase, View, on_device
from raysegda.parts.classmix import LABEL_VALUES, class_mask, paste
from raysegda.parts.tokens import QUIET_SECONDS
from raysegda.storage.files import file_sha256
from raysegda.storage.paths import locate
from raysegda.storage.retry import WAITS

CACHE = "labels-v1"


class FixedTeacher(Part):
    """As the labels are known before the crops are drawn, it draws them again, by class."""

    weights: Tensor  # of the loss, by label

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        assert context.plan.target is not None and self.config.teacher.model
        self.frames, self.device = context.plan.target, context.student.mean.device
        self.path = locate(self.config.teacher.model)
        self._model: Callable[[], Model] = cache(self._load)
        # Other kernels round differently, and a resumed run must find what it would compute.
        kernels = torch.__version__, self.device.type, torch.backends.cpu.get_cpu_capability()
        images = self.frames.dataset.manifest.fingerprint, self.frames.box, self.frames.intake
        teacher = file_sha256(model_file(self.path)), self.config.teacher.flip
        digest = hashlib.sha256(ascii((teacher, images, kernels)).encode()).hexdigest()
        self._folder = f"{CACHE}/{digest[:24]}"
        self._sampler: EvenClassSampler | None = None
        self.register_buffer("weights", torch.ones(VOID + 1), persistent=False)

    def _load(self) -> Model:
        model = TrainedModel.load(self.path, Inference(flip=self.config.teacher.flip))
        place(model.network, self.device)
        return suited_to(model, self.frames.dataset, Reading(self.frames.intake.order))

    def labels_of(self, row: int) -> np.ndarray:
        """2×H×W uint8, for a frame: each pixel's class, and its probability from 0 to 255."""
        name = f"{self._folder}/{self.frames.rows[row]}"
        return cached_array(name, partial(self._predict, row), once=True)

    def _predict(self, row: int) -> np.ndarray:
        """The teacher sees the image itself, as in `predict`, and not the student's frame."""
        # Loading draws random weights, and whether it happens depends on the cache.
        with torch.random.fork_rng([]):
            model = self._model()
        maps = model.segment_with_confidence(self.frames.dataset.image(self.frames.rows[row]))
        height, width = self.frames.image(row).shape[:2]
        return np.stack([resize_mask(each, (width, height)) for each in maps])

    def begin_phase(self, step: int) -> Phase | None:
        if self._sampler:
            return None
        classes, patience = len(self.context.classes), time.monotonic() + QUIET_SECONDS
        pixels = np.zeros((len(self.frames), classes), np.int64)
        # In any order, so that workers and trials that start together share the work.
        for row in np.random.default_rng().permutation(len(pixels)).tolist():
            pixels[row] = value_counts(self.labels_of(row)[0])[:classes]
            if time.monotonic() > patience:
                WAITS.warning(f"The teacher is labelling {len(pixels):,} images, once.")
                patience = np.inf
        self._sampler, self._model = EvenClassSampler(pixels), cache(self._load)
        balance = self.config.loss.balance
        self.weights[:classes] = class_weights(torch.tensor(pixels.sum(0)), balance)
        return None

    def prepare(self, group: Group) -> None:
        rng = group.rng("fixed teacher")
        crops = [self._crop(row, rng) for row in group.target_pick[:, 0].tolist()]
        images, labels, picks = (np.stack(each) for each in zip(*crops, strict=True))
        group.target = group.crop = as_images(sent(images, self.device))
        maps = sent(labels, self.device)
        group.teacher_labels, group.confidence = maps[:, 0].long(), maps[:, 1] / 255
        group.target_region, group.target_pick = torch.full_like(maps[:, 0], INNER), picks
        group.valid = group.usable = group.target_region == INNER
        group.target_tokens = group.crop_tokens = self.context.crop_tokens("target", picks)

    def _crop(self, row: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        assert self._sampler is not None
        crop, wanted = self.config.data.crop, None
        if rng.random() < self.config.data.oversample:
            row, wanted = self._sampler.draw(rng)
        frame, labels = self.frames.image(row), self.labels_of(row)
        # It zooms out no further than the frame reaches, so nothing is padded.
        least = max(crop[0] / frame.shape[1], crop[1] / frame.shape[0])
        scale = max(rng.uniform(*self.config.source.scale), least)
        size = max(round(crop[0] / scale), 1), max(round(crop[1] / scale), 1)
        if wanted is None:
            window = Window.draw(frame, size, rng)
        else:
            pixel = rng.choice(np.flatnonzero(labels[0] == wanted))
            window = Window.around(frame, size, np.array(divmod(pixel, frame.shape[1])), rng)
        flip = rng.random() < 0.5
        image = cv2.resize(window.cut(frame, flip, 0), crop)
        maps = np.stack([resize_mask(window.cut(each, flip, 0), crop) for each in labels])
        return image, maps, np.array([row, window.top, window.left, flip])

    def mix(self, group: Group, view: View) -> View:
        view = replace(view, weights=view.weights * self.weights[view.labels])
        if self.config.supervised or not self.config.mix.classmix:
            return view
        # Without a source, every second crop gets classes from the one before it.
        order = torch.arange(len(view.labels), device=self.device)
        donor = view.reordered(order.roll(1))
        priority = group.rng("classmix").random((len(order), LABEL_VALUES))
        mask = class_mask(donor.labels, on_device(priority, order))
        return paste(group, view, donor, mask & (order % 2 == 1)[:, None, None])
