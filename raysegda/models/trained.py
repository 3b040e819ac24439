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
from raysegda.data.images import Box, fit_image, fitted_size
from raysegda.errors import InputError
from raysegda.models.confidence import upsampled_confidence
from raysegda.models.layers import as_images, resize
from raysegda.models.networks import load_network
from raysegda.models.precision import autocast, compute_dtype
from raysegda.models.released import read_released
from raysegda.models.segmenter import Segmenter
from raysegda.models.stored import StoredModel, model_file, read_own
from raysegda.models.tuning import plain_weights
from raysegda.models.upsampling import upsampled_argmax
from raysegda.models.windows import average, cut, sliding

MIN_SIDE = 32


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

    def save(self, path: Path, frozen_norm: bool = False, mlflow_run_id: str | None = None) -> None:
        use = self.classes, self.frame_size, self.window, self.unscored, self.precision
        origin = frozen_norm, mlflow_run_id, self.trained_on
        StoredModel(self.architecture, plain_weights(self.network), *use, *origin).write(path)

    @classmethod
    def load(cls, path: Path, inference: Inference | None = None) -> "TrainedModel":
        """On the GPU if there is one."""
        stored = read_model(path)
        network = load_network(stored, path).eval()
        place(network, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
        use = stored.classes, stored.frame_size, stored.window, stored.unscored, stored.precision
        return cls(
            network,
            stored.architecture,
            *use,
            inference or Inference(),
            trained_on=stored.trained_on,
        )

    def segment(self, image: np.ndarray) -> np.ndarray:
        """H×W×3 uint8 RGB to H×W uint8 class indices.

        Validation, `predict` and the served model all end here, so their masks agree.
        """
        with self._enough_threads():
            scores, corners = self._scores(image)[0], self.architecture.align_corners
            return upsampled_argmax(scores, image.shape[:2], corners).cpu().numpy()

    def segment_with_confidence(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`segment`'s mask, and the probability of each pixel's class as uint8 of 0 to 255."""
        are_logits = len(self.inference.scales) == 1 and not self.inference.flip
        with self._enough_threads():
            scores = self._scores(image)[0], image.shape[:2], self.architecture.align_corners
            maps = upsampled_argmax(*scores), upsampled_confidence(*scores, are_logits)
            return maps[0].cpu().numpy(), maps[1].cpu().numpy()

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
        _check_image(image)
        width, height = fitted_size(image.shape[1], image.shape[0], self.frame_size)
        boxes = [(round(s * width), round(s * height)) for s in sorted(self.inference.scales)]
        frames = [fit_image(image, box) for box in boxes]
        if len(frames) == 1 and not self.inference.flip:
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
        """1×K×h×w for an image that is already at the model's frame size."""
        device, asked = self.network.mean.device, self.inference
        images = as_images(torch.tensor(frame, device=device)[None])
        images = resize(images, [max(side, MIN_SIDE) for side in images.shape[-2:]])
        window = self.window if asked.window == AUTO else asked.window
        precision = self.precision if asked.precision == AUTO else asked.precision
        with autocast(device, compute_dtype(precision, device)):
            if window is None and self.tokens_of and min(frame.shape[:2]) >= MIN_SIDE:
                return self.network(images, self.tokens_of(frame)).logits
            if window is None:
                return self.network(images).logits
            windows = sliding(images.shape[-2:], window[::-1])
            crops = (cut(images, window) for window in windows)
            corners = self.architecture.align_corners
            pieces = (resize(self.network(c).logits, c.shape[-2:], corners) for c in crops)
            return average(pieces, windows)


def _check_image(image: object) -> None:
    found = type(image).__name__
    if isinstance(image, np.ndarray):
        if image.dtype == np.uint8 and image.shape[2:] == (3,) and image.size:
            return
        found = f"{image.dtype} of shape {image.shape}"
    raise InputError(
        f"The image must be an H×W×3 array of uint8 RGB, from 0 to 255, but is {found}. "
        "Convert floats from 0 to 1 with (255 * image).round().astype('uint8')."
    )
