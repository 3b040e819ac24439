"""Batched colour operations on N×3×H×W images in [0, 1], with one factor per image.

Further bands after the three colours pass through unchanged.
"""

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor


def grey(images: Tensor) -> Tensor:
    red, green, blue = images[:, :3].split(1, 1)
    return 0.2989 * red + 0.587 * green + 0.114 * blue


def with_colours(images: Tensor, colours: Tensor) -> Tensor:
    """`images` with its first three channels replaced by `colours`, which may be one grey."""
    colours = colours.expand(-1, 3, -1, -1)
    return colours if images.shape[1] == 3 else torch.cat([colours, images[:, 3:]], 1)


def greyed(images: Tensor) -> Tensor:
    return with_colours(images, grey(images))


def scale_saturation(images: Tensor, factor: Tensor) -> Tensor:
    """Multiply S in HSV, which moves each channel along its distance from the largest."""
    value = images.amax(1, keepdim=True)
    chroma = value - images.amin(1, keepdim=True)
    return value - (value - images) * torch.minimum(factor, value / chroma.clamp(min=1e-8))


def rotate_hue(images: Tensor, turns: Tensor) -> Tensor:
    red, green, blue = images.split(1, 1)
    value = images.amax(1, keepdim=True)
    chroma = value - images.amin(1, keepdim=True)
    sector = torch.where(
        value == red,
        green - blue,
        torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma),
    ) / chroma.clamp(min=1e-8)
    offsets = torch.arange(5, 0, -2, device=images.device).view(1, 3, 1, 1)
    position = (sector + 6 * turns + offsets) / 6
    position = 6 * (position - position.floor())
    return value - chroma * torch.minimum(position, 4 - position).clamp(0, 1)


def gaussian_blur(images: Tensor, sigma: Tensor, radius: int) -> Tensor:
    """Separable, with reflected borders."""
    offsets = torch.arange(-radius, radius + 1, device=images.device).view(-1, 1, 1, 1, 1)
    taps = (-0.5 * (offsets / sigma) ** 2).softmax(0)
    blurred = F.pad(images, [radius] * 4, mode="reflect")
    for dim in (2, 3):
        padded, length = blurred, images.shape[dim]
        blurred = taps[0] * padded.narrow(dim, 0, length)
        for offset in range(1, len(taps)):
            blurred.addcmul_(taps[offset], padded.narrow(dim, offset, length))
    return blurred


def blend_jitter(
    images: Tensor, amounts: Tensor, order: Iterable[int], strength: float, turns: float
) -> Tensor:
    """Torchvision's brightness, contrast, saturation and hue, by `amounts` from -1 to 1."""
    jitters: tuple[Callable[[Tensor, Tensor], Tensor], ...] = (
        lambda images, amount: images * (1 + strength * amount),
        lambda images, amount: images.lerp(grey(images).mean((2, 3), True), -strength * amount),
        lambda images, amount: images.lerp(grey(images), -strength * amount),
        lambda images, amount: rotate_hue(images, turns * amount),
    )
    colours = images[:, :3]
    for index in order:
        colours = jitters[index](colours, amounts[index]).clamp(0, 1)
    return with_colours(images, colours)
