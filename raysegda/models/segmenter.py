"""An encoder and a head."""

import torch
from torch import Tensor, nn

from raysegda.config.schema import Architecture
from raysegda.models.encoders import build_encoder
from raysegda.models.heads import Output, build_head
from raysegda.models.layers import channels_last
from raysegda.models.losses import Criterion

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)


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
        return self.head(self.encoder(self.encoder_input(images)), images)

    def loss(self, output: Output, labels: Tensor, weights: Tensor, criterion: Criterion) -> Tensor:
        return self.head.loss(output, labels, weights, criterion)

    def freeze_norms(self) -> None:
        """Fix the statistics and affine maps of BatchNorm."""
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eval()
                for parameter in module.parameters(recurse=False):
                    parameter.requires_grad_(False)
