"""An encoder and a head."""

import torch
from torch import Tensor, nn

from raysegda.config.schema import Architecture
from raysegda.data.intake import channels
from raysegda.models.encoders import Encoder, build_encoder
from raysegda.models.heads import Head, Output, build_head
from raysegda.models.layers import channels_last
from raysegda.models.losses import Criterion
from raysegda.models.spectral import MEAN, STD, Spectral, Tint


class Segmenter(nn.Module):
    """Takes RGB in [0, 1], and then any further bands."""

    mean: Tensor
    std: Tensor
    fixed_size: tuple[int, int] | None = None  # the only width and height that it takes

    def __init__(
        self, architecture: Architecture, class_count: int, pretrained: bool | str
    ) -> None:
        super().__init__()
        self.encoder, self.head = self.build(architecture, class_count, pretrained)
        count = len(channels(architecture.bands))
        for name, further in (("mean", MEAN), ("std", STD)):
            values = torch.tensor([*getattr(architecture, name), *[further] * (count - 3)])
            self.register_buffer(name, values.view(1, count, 1, 1), persistent=False)
        self.spectral = Spectral(count, class_count) if count > 3 else None
        # Tokens must not depend on what is learned, as a frozen encoder's are computed once.
        self.tint = Tint(count) if count > 3 and architecture.head != "detail" else None

    def build(
        self, architecture: Architecture, class_count: int, pretrained: bool | str
    ) -> tuple[Encoder, Head]:
        encoder = build_encoder(architecture, pretrained)
        return encoder, build_head(architecture.head, architecture, encoder.channels, class_count)

    def standardised(self, images: Tensor) -> Tensor:
        return channels_last((images - self.mean) / self.std)

    def normalise(self, images: Tensor) -> Tensor:
        """The three channels that an encoder takes."""
        images = self.standardised(images)
        if self.spectral is None:
            return images
        return channels_last(self.tint(images) if self.tint else images[:, :3])

    def encoder_input(self, images: Tensor) -> Tensor:
        """What `Output.features` are computed from."""
        return self.normalise(images)

    def forward(self, images: Tensor, tokens: Tensor | None = None) -> Output:
        """Only a network with a frozen encoder is given `tokens`."""
        return self.decode(self.encoder(self.encoder_input(images)), images)

    def decode(self, features: list[Tensor], images: Tensor) -> Output:
        output = self.head(features, images)
        if self.spectral:
            further = self.spectral(self.standardised(images), output.logits.shape[-2:])
            output.logits = output.logits + further
        return output

    def loss(self, output: Output, labels: Tensor, weights: Tensor, criterion: Criterion) -> Tensor:
        return self.head.loss(output, labels, weights, criterion)

    def freeze_norms(self) -> None:
        """Fix the statistics and affine maps of BatchNorm."""
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eval()
                for parameter in module.parameters(recurse=False):
                    parameter.requires_grad_(False)
