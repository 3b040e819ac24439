"""A trained model: the network, with all that is needed to turn an image into a mask."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from raysegda.config.inference import Inference
from raysegda.config.schema import Architecture
from raysegda.config.types import AUTO, Precision
from raysegda.data.blending import segment_whole
from raysegda.data.images import Box, fit_image, fitted_size
from raysegda.data.intake import Intake
from raysegda.models.confidence import upsampled_confidence
from raysegda.models.devices import best_device
from raysegda.models.layers import as_images, resize
from raysegda.models.networks import load_network
from raysegda.models.precision import autocast, compute_dtype
from raysegda.models.released import read_released
from raysegda.models.replay import Replayed, replayable
from raysegda.models.segmenter import Segmenter
from raysegda.models.stored import StoredModel, model_file, read_own
from raysegda.models.tuning import plain_weights
from raysegda.models.upsampling import upsampled_argmax
from raysegda.models.windows import average, cut, sliding

MIN_SIDE = 32
PLAIN_PASSES = 2  # of one size on a GPU, before it is worth recording


def place(module: nn.Module, device: torch.device) -> None:
    module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def read_model(path: Path) -> StoredModel:
    """From a run's directory, a model file or a released checkpoint."""
    file = model_file(path)
    return read_own(file) or read_released(file)


@dataclass
class TrainedModel:
    network: Segmenter
    architecture: Architecture
    classes: list[str]
    frame_size: Box | None
    window: Box | None
    unscored: Sequence[str] = ()
    precision: Precision = "auto"
    inference: Inference = field(default_factory=Inference)
    # On one thread torch picks other CPU kernels, whose rounding flips a pixel now and then.
    min_threads: int = 2
    trained_on: dict[str, str] = field(default_factory=dict)  # as in StoredModel
    # During training, a frozen encoder's tokens of a frame come from the cache.
    tokens_of: Callable[[np.ndarray], Tensor] | None = None
    intake: Intake = field(default_factory=Intake)
    replayed: Replayed | None = None  # stands in for `network`
    at_once: int = field(default=1, init=False)  # Torch spreads each image over the cores.

    def save(self, path: Path, frozen_norm: bool = False, mlflow_run_id: str | None = None) -> None:
        use = self.classes, self.frame_size, self.window, self.unscored, self.precision
        origin = frozen_norm, mlflow_run_id, self.trained_on
        weights = plain_weights(self.network)
        StoredModel(self.architecture, weights, *use, *origin, intake=self.intake).write(path)

    @classmethod
    def load(cls, path: Path, inference: Inference | None = None) -> "TrainedModel":
        """On the GPU if there is one."""
        stored = read_model(path)
        network = load_network(stored, path).eval()
        place(network, best_device())
        replays = network.mean.is_cuda and replayable(network)
        use = stored.classes, stored.frame_size, stored.window, stored.unscored, stored.precision
        return cls(
            network,
            stored.architecture,
            *use,
            inference or Inference(),
            trained_on=stored.trained_on,
            intake=stored.intake,
            replayed=Replayed(network, PLAIN_PASSES) if replays else None,
        )

    def segment(self, image: np.ndarray) -> np.ndarray:
        """H×W×3 uint8 RGB, or the bands and type that it was trained for, to H×W class indices.

        Validation, `predict` and the served model all end here, so their masks agree.
        """
        if tile := self._tile(image):
            return segment_whole(self.probabilities, image, tile)[0]
        with self._enough_threads():
            scores, corners = self._scores(image)[0], self.architecture.align_corners
            return upsampled_argmax(scores, image.shape[:2], corners).cpu().numpy()

    def segment_with_confidence(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`segment`'s mask, and the probability of each pixel's class as uint8 of 0 to 255."""
        if tile := self._tile(image):
            return segment_whole(self.probabilities, image, tile)
        with self._enough_threads():
            scores = self._scores(image)[0], image.shape[:2], self.architecture.align_corners
            maps = upsampled_argmax(*scores), upsampled_confidence(*scores, self._has_one_view)
            return maps[0].cpu().numpy(), maps[1].cpu().numpy()

    def probabilities(self, image: np.ndarray) -> np.ndarray:
        """K×H×W float32, of the image taken whole."""
        self.intake.check(image)
        with self._enough_threads():
            scores = self._scores(image).contiguous()
            scores = resize(scores, image.shape[:2], self.architecture.align_corners)[0]
            return (
                (scores.softmax(0) if self._has_one_view else scores / scores.sum(0)).cpu().numpy()
            )

    @property
    def _has_one_view(self) -> bool:
        return len(self.inference.scales) == 1 and not self.inference.flip

    def _tile(self, image: np.ndarray) -> Box | None:
        self.intake.check(image)
        return self.intake.tile_for(image.shape[1::-1])

    @contextmanager
    def _enough_threads(self) -> Iterator[None]:
        threads = torch.get_num_threads()
        torch.set_num_threads(max(threads, self.min_threads))
        try:
            yield
        finally:
            torch.set_num_threads(threads)

    def _scores(self, image: np.ndarray) -> Tensor:
        """Logits; or, with several views, their probabilities summed at the largest frame."""
        image, own = self.intake.scaled(image), (image.shape[1], image.shape[0])
        width, height = fitted_size(*own, self.intake.frame_box(own, self.frame_size))
        boxes = [(round(s * width), round(s * height)) for s in sorted(self.inference.scales)]
        frames = [fit_image(image, box) for box in boxes]
        if self._has_one_view:
            return self.logits(frames[0])
        size, corners = frames[-1].shape[:2], self.architecture.align_corners
        total = self.network.mean.new_zeros(1, len(self.classes), *size)
        for frame in frames:
            total += resize(self.logits(frame), size, corners).softmax(1)
            if self.inference.flip:
                mirrored = self.logits(frame[:, ::-1].copy())
                total += resize(mirrored, size, corners).softmax(1).flip(3)
        return total

    @torch.no_grad()
    def logits(self, frame: np.ndarray) -> Tensor:
        """1×K×h×w for an image that is already scaled, and at the model's frame size."""
        device, asked = self.network.mean.device, self.inference
        images = as_images(torch.tensor(frame, device=device)[None])
        images = resize(images, [max(side, MIN_SIDE) for side in images.shape[-2:]])
        window = self.window if asked.window == AUTO else asked.window
        precision = self.precision if asked.precision == AUTO else asked.precision
        with autocast(device, compute_dtype(precision, device)):
            if window is None and self.tokens_of and min(frame.shape[:2]) >= MIN_SIDE:
                return self.network(images, self.tokens_of(frame)).logits
            network = self.replayed if self.replayed and images.is_cuda else self.network
            if window is None:
                return network(images).logits
            windows = sliding(images.shape[-2:], window[::-1])
            crops = (cut(images, window) for window in windows)
            corners = self.architecture.align_corners
            pieces = (resize(network(c).logits, c.shape[-2:], corners) for c in crops)
            return average(pieces, windows)
