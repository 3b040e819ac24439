"""A trained model: the network, with all that is needed to turn an image into a mask."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from raysegda.config.schema import ModelSettings
from raysegda.data.images import Box, fit_image
from raysegda.errors import InputError
from raysegda.files import MODEL_FILE
from raysegda.models.layers import as_images, resize
from raysegda.models.segmenter import Segmenter
from raysegda.models.weights import load_exactly, read_stored, write_stored

FORMAT_VERSION = 1
MIN_SIDE = 32
MAX_UPSAMPLED_VALUES = 2**24


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def place(module: nn.Module, device: torch.device) -> None:
    module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


@dataclass
class TrainedModel:
    network: Segmenter
    settings: ModelSettings
    classes: list[str]
    frame_size: Box | None

    def save(self, path: Path) -> None:
        header = {
            "format_version": FORMAT_VERSION,
            "model": self.settings.model_dump(mode="json", exclude={"pretrained"}),
            "classes": self.classes,
            "frame_size": self.frame_size,
        }
        write_stored(path, self.network.state_dict(), header)

    @classmethod
    def load(cls, path: Path, device: torch.device | None = None) -> "TrainedModel":
        """Load a model file, or the one in a run's directory."""
        file = path / MODEL_FILE if path.is_dir() else path
        if not file.is_file():
            raise InputError(
                f"There is no model at {path}. Give the --out directory of a finished run or "
                "sweep, or a URI such as models:/NAME@champion."
            )
        tensors, header = read_stored(file, FORMAT_VERSION)
        if "model" not in header:
            raise InputError(f"{file} is a training checkpoint. Give the run's directory.")
        settings = ModelSettings(**header["model"], pretrained=False)
        network = Segmenter(settings, len(header["classes"])).eval()
        load_exactly(network, tensors, file)
        place(network, device or default_device())
        size = header["frame_size"]
        return cls(network, settings, header["classes"], size and tuple(size))

    @torch.no_grad()
    def segment(self, image: np.ndarray) -> np.ndarray:
        """H×W×3 uint8 RGB to H×W uint8 class indices.

        Validation, `predict` and the served model all end here, in fp32, so their masks agree.
        """
        frame = torch.from_numpy(fit_image(image, self.frame_size))
        images = as_images(frame[None].to(self.network.mean.device))
        images = resize(images, [max(side, MIN_SIDE) for side in images.shape[-2:]])
        return upsampled_argmax(self.network(images).logits[0], image.shape[:2]).cpu().numpy()


def upsampled_argmax(logits: Tensor, size: tuple[int, ...]) -> Tensor:
    """The argmax of K×h×w logits at `size`, holding only a few classes at that size at once."""
    best = logits.new_full(size, -torch.inf)
    labels = torch.zeros(size, dtype=torch.uint8, device=logits.device)
    chunk = max(1, MAX_UPSAMPLED_VALUES // best.numel())
    for first in range(0, len(logits), chunk):
        upsampled = resize(logits[None, first : first + chunk].contiguous(), size)[0]
        for index, scores in enumerate(upsampled, first):
            labels.masked_fill_(scores > best, index)
            torch.maximum(best, scores, out=best)
    return labels
