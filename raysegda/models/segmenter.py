"""An encoder and a head."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from raysegda.config.schema import Architecture
from raysegda.models.encoders import build_encoder
from raysegda.models.heads import build_head
from raysegda.models.layers import channels_last
from raysegda.models.windows import Window

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)


@dataclass
class Output:
    logits: Tensor  # fp32, at the head's resolution
    features: list[Tensor]  # the encoder's
    hidden: Tensor  # what the classifier saw
    detail: tuple[Tensor, Window] | None = None  # HRDA's detail logits, and their pixels

    def detach(self) -> "Output":
        features = [maps.detach() for maps in self.features]
        return Output(self.logits.detach(), features, self.hidden.detach())


class Segmenter(nn.Module):
    """Takes RGB in [0, 1]."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, architecture: Architecture, class_count: int, pretrained: bool | str
    ) -> None:
        super().__init__()
        self.encoder = build_encoder(architecture, pretrained)
        self.head = build_head(architecture.head, architecture, self.encoder.channels, class_count)
        self.register_buffer("mean", torch.tensor(MEAN).view(1, 3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(STD).view(1, 3, 1, 1), persistent=False)

    def normalise(self, images: Tensor) -> Tensor:
        return channels_last((images - self.mean) / self.std)

    def encoder_input(self, images: Tensor) -> Tensor:
        """What `Output.features` are computed from."""
        return self.normalise(images)

    def forward(self, images: Tensor) -> Output:
        features = self.encoder(self.encoder_input(images))
        logits, hidden = self.head(features)
        return Output(logits.float(), features, hidden)

    def freeze_norms(self) -> None:
        """Fix the statistics and affine maps of BatchNorm."""
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eval()
                for parameter in module.parameters(recurse=False):
                    parameter.requires_grad_(False)
