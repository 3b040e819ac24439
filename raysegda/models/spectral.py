"""What an image's further bands add to a network whose encoder was pretrained on RGB."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raysegda.models.layers import pointwise, resize

WIDTH = 32
MEAN, STD = 0.45, 0.225  # of a further band, like those of ImageNet's colours


class Spectral(nn.Module):
    """Logits from each pixel's own values in all bands. They start at zero."""

    def __init__(self, channels: int, class_count: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(channels, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.classifier = nn.Linear(WIDTH, class_count, bias=False)
        nn.init.zeros_(self.classifier.weight)

    def forward(self, images: Tensor, size: torch.Size) -> Tensor:
        """`images` are normalised."""
        hidden = F.relu(pointwise(self.first, resize(images, size)))
        return pointwise(self.classifier, F.relu(pointwise(self.second, hidden))).float()


class Tint(nn.Linear):
    """Mixes the further bands into the colours that an encoder learns from. It starts at zero."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels - 3, 3, bias=False)
        nn.init.zeros_(self.weight)

    def forward(self, images: Tensor) -> Tensor:
        others = F.linear(images[:, 3:].permute(0, 2, 3, 1), self.weight)
        return images[:, :3] + others.permute(0, 3, 1, 2)
