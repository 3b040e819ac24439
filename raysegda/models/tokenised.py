"""A network with the detail head, whose encoder may be frozen and paid for once."""

import hashlib
from collections.abc import Callable
from copy import deepcopy
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raysegda.config.schema import Architecture
from raysegda.data.arrays import cached_array
from raysegda.data.intake import channels
from raysegda.data.tokens import cell_size, grid_of
from raysegda.models.detail import DetailHead
from raysegda.models.encoders import build_encoder
from raysegda.models.heads import Head, Output
from raysegda.models.layers import OneDnnLinear, as_images, channels_last, resize
from raysegda.models.precision import autocast
from raysegda.models.segmenter import Segmenter
from raysegda.models.weights import weights_sha256

CACHE = "tokens-v1"


class Tokeniser(nn.Module):
    """Normalised images to one map: the encoder's last two, side by side, at `token_size`."""

    def __init__(self, architecture: Architecture, pretrained: bool | str) -> None:
        super().__init__()
        self.network = build_encoder(architecture, pretrained)
        self.channels = [sum(self.network.channels[-2:])]
        self.token_size, self.frozen = architecture.token_size, architecture.tune == "none"
        if self.frozen:
            self.requires_grad_(False).eval()
            for layer in self.modules():
                if type(layer) is nn.Linear:
                    layer.__class__ = OneDnnLinear

    def backbone(self) -> nn.Module:
        return self.network.backbone()

    def train(self, mode: bool = True) -> "Tokeniser":
        return super().train(mode and not self.frozen)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Tokeniser":
        """Student and teacher share a frozen encoder."""
        if self.frozen:
            return self
        copy = memo[id(self)] = object.__new__(Tokeniser)
        copy.__dict__.update(deepcopy(self.__dict__, memo))
        return copy

    @cached_property
    def sha256(self) -> str:
        return weights_sha256(self.state_dict())

    def forward(self, images: Tensor) -> list[Tensor]:
        grid = grid_of(images.shape[-2:], self.token_size)
        size = [self.network.patch * count for count in grid]
        with torch.autocast(images.device.type, enabled=False):
            shrinks = self.network.patch < self.token_size
            images = F.interpolate(images, size, mode="bilinear", antialias=shrinks)
        maps = [resize(maps, grid) for maps in self.network(channels_last(images))[-2:]]
        tokens = torch.cat(maps, 1).permute(0, 2, 3, 1)
        tokens = F.layer_norm(tokens.float(), self.channels)
        # Rounded as in the cache, so that a mask is the same with and without it.
        return [(tokens.half() if self.frozen else tokens).permute(0, 3, 1, 2)]


class TokenSegmenter(Segmenter):
    encoder: Tokeniser  # type: ignore[assignment]

    def build(
        self, architecture: Architecture, class_count: int, pretrained: bool | str
    ) -> tuple[Any, Head]:
        encoder, self.cell = Tokeniser(architecture, pretrained), cell_size(architecture.token_size)
        sizes = encoder.channels[0], architecture.width, class_count, architecture.detail_stride
        return encoder, DetailHead(*sizes, len(channels(architecture.bands)))

    def forward(self, images: Tensor, tokens: Tensor | None = None) -> Output:
        """`tokens` stand in for the encoder's, which a frozen one makes of the whole frame."""
        if tokens is None:
            (tokens,) = self.encoder(self.encoder_input(images))
        cells = resize(channels_last(tokens.float()), grid_of(images.shape[-2:], self.cell))
        return self.decode([cells], images)


class TokenCache:
    """The frozen encoder's tokens of whole frames, shared by all steps, seeds and trials."""

    def __init__(self, network: TokenSegmenter, dtype: torch.dtype) -> None:
        self.network, self.dtype = network, dtype
        encoder, device = network.encoder, network.mean.device
        # Other kernels round differently, and a resumed run must find what it would compute.
        kernels = torch.__version__, device.type, torch.backends.cpu.get_cpu_capability(), dtype
        settings = encoder.token_size, network.mean[:, :3].tolist(), network.std[:, :3].tolist()
        facts = encoder.sha256, type(encoder.network), settings, kernels
        self._folder = f"{CACHE}/{hashlib.sha256(repr(facts).encode()).hexdigest()[:24]}"

    def name_of(self, frame: np.ndarray) -> str:
        digest = hashlib.sha256(np.ascontiguousarray(frame[..., :3]).data).hexdigest()[:32]
        return f"{self._folder}/{digest}-{frame.shape[1]}x{frame.shape[0]}"

    def read(self, name: str, frame: Callable[[], np.ndarray]) -> np.ndarray:
        """h×w×C. `frame` is asked for only if they must be computed."""
        return cached_array(name, lambda: self._compute(frame()), once=True)

    def __call__(self, frame: np.ndarray) -> Tensor:
        """1×C×h×w, on the network's device."""
        tokens = torch.tensor(self.read(self.name_of(frame), lambda: frame))
        return tokens.to(self.network.mean.device).permute(2, 0, 1)[None]

    @torch.no_grad()
    def _compute(self, frame: np.ndarray) -> np.ndarray:
        network, device = self.network, self.network.mean.device
        images = network.encoder_input(as_images(torch.tensor(frame, device=device)[None]))
        with autocast(device, self.dtype):
            return network.encoder(images)[0][0].permute(1, 2, 0).cpu().numpy()
