"""An encoder and a head."""

import torch
from torch import Tensor, nn

from raysegda.config.schema import Architecture
from raysegda.models.encoders import Encoder, build_encoder
from raysegda.models.heads import Head, Output, build_head
from raysegda.models.layers import channels_last
from raysegda.models.losses import Criterion


class Segmenter(nn.Module):
    """Takes RGB in [0, 1]."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, architecture: Architecture, class_count: int, pretrained: bool | str
    ) -> None:
        super().__init__()
        self.encoder, self.head = self.build(architecture, class_count, pretrained)
        for name in ("mean", "std"):
            values = torch.tensor(getattr(architecture, name)).view(1, 3, 1, 1)
            self.register_buffer(name, values, persistent=False)

    def build(
        self, architecture: Architecture, class_count: int, pretrained: bool | str
    ) -> tuple[Encoder, Head]:
        encoder = build_encoder(architecture, pretrained)
        return encoder, build_head(architecture.head, architecture, encoder.channels, class_count)

    def normalise(self, images: Tensor) -> Tensor:
        return channels_last((images - self.mean) / self.std)

    def encoder_input(self, images: Tensor) -> Tensor:
        """What `Output.features` are computed from."""
        return self.normalise(images)

    def forward(self, images: Tensor, tokens: Tensor | None = None) -> Output:
        """Only a network with a frozen encoder is given `tokens`."""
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
