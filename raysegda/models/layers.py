"""Small pieces that several networks share."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def resize(maps: Tensor, size: Sequence[int], align_corners: bool = False) -> Tensor:
    if tuple(maps.shape[-2:]) == tuple(size):
        return maps
    return F.interpolate(maps, tuple(size), mode="bilinear", align_corners=align_corners)


def stretch_to_multiple(images: Tensor, multiple: int) -> Tensor:
    return resize(images, [multiple * -(-side // multiple) for side in images.shape[-2:]])


def channels_last(maps: Tensor) -> Tensor:
    return maps.contiguous(memory_format=torch.channels_last)


def as_images(pixels: Tensor) -> Tensor:
    """N×H×W×3 uint8 to N×3×H×W in [0, 1], channels-last."""
    return pixels.permute(0, 3, 1, 2) / 255


class ConvBnRelu(nn.Module):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int = 1,
        stride: int = 1,
        dilation: int = 1,
        groups: int = 1,
    ) -> None:
        super().__init__()
        padding = dilation * (kernel // 2)
        self.conv = nn.Conv2d(
            inputs, outputs, kernel, stride, padding, dilation, groups, bias=False
        )
        self.bn = nn.BatchNorm2d(outputs)
        nn.init.kaiming_normal_(self.conv.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, maps: Tensor) -> Tensor:
        return self.activate(self.conv(maps))

    def activate(self, maps: Tensor) -> Tensor:
        # BatchNorm is several times slower on a tensor that is not dense.
        return F.relu(self.bn(channels_last(maps)), inplace=True)


def classifier(inputs: int, outputs: int, kernel: int = 1, dilation: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, kernel, padding=dilation * (kernel // 2), dilation=dilation)
    nn.init.normal_(layer.weight, std=0.01)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer
