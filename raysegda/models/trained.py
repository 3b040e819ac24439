"""A trained model: the network, with all that is needed to turn an image into a mask."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from raysegda.config.schema import Architecture
from raysegda.data.images import Box, fit_image
from raysegda.models.hrda import build_network
from raysegda.models.layers import as_images, resize
from raysegda.models.released import read_released
from raysegda.models.segmenter import Segmenter
from raysegda.models.stored import StoredModel, model_file, read_own
from raysegda.models.weights import load_exactly
from raysegda.models.windows import average, cut, sliding

MIN_SIDE = 32
MAX_UPSAMPLED_VALUES = 2**24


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
    # On one thread torch picks other CPU kernels, whose rounding flips a pixel now and then.
    min_threads: int = 2

    def save(self, path: Path, frozen_norm: bool = False, mlflow_run_id: str | None = None) -> None:
        tensors, sizes = self.network.state_dict(), (self.frame_size, self.window)
        StoredModel(
            self.architecture, tensors, self.classes, *sizes, frozen_norm, mlflow_run_id
        ).write(path)

    @classmethod
    def load(cls, path: Path) -> "TrainedModel":
        """On the GPU if there is one."""
        stored = read_model(path)
        network = build_network(stored.architecture, len(stored.classes)).eval()
        load_exactly(network, stored.tensors, path)
        place(network, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
        return cls(network, stored.architecture, stored.classes, stored.frame_size, stored.window)

    def segment(self, image: np.ndarray) -> np.ndarray:
        """H×W×3 uint8 RGB to H×W uint8 class indices.

        Validation, `predict` and the served model all end here, in fp32, so their masks agree.
        """
        threads = torch.get_num_threads()
        torch.set_num_threads(max(threads, self.min_threads))
        try:
            logits = self.logits(fit_image(image, self.frame_size))[0]
            corners = self.architecture.align_corners
            return upsampled_argmax(logits, image.shape[:2], corners).cpu().numpy()
        finally:
            torch.set_num_threads(threads)

    @torch.no_grad()
    def logits(self, frame: np.ndarray) -> Tensor:
        """1×K×h×w for an image that is already at the model's frame size."""
        images = as_images(torch.from_numpy(frame)[None].to(self.network.mean.device))
        images = resize(images, [max(side, MIN_SIDE) for side in images.shape[-2:]])
        if self.window is None:
            return self.network(images).logits
        windows = sliding(images.shape[-2:], self.window[::-1])
        crops = (cut(images, window) for window in windows)
        corners = self.architecture.align_corners
        pieces = (resize(self.network(crop).logits, crop.shape[-2:], corners) for crop in crops)
        return average(pieces, windows)


def upsampled_argmax(logits: Tensor, size: tuple[int, ...], corners: bool = False) -> Tensor:
    """The argmax of K×h×w logits at `size`, holding only a few classes at that size at once."""
    best = logits.new_full(size, -torch.inf)
    labels = torch.zeros(size, dtype=torch.uint8, device=logits.device)
    chunk = max(1, MAX_UPSAMPLED_VALUES // best.numel())
    for first in range(0, len(logits), chunk):
        upsampled = resize(logits[None, first : first + chunk].contiguous(), size, corners)[0]
        for index, scores in enumerate(upsampled, first):
            labels.masked_fill_(scores > best, index)
            torch.maximum(best, scores, out=best)
    return labels
