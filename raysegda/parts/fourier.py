"""Swapping low-frequency amplitudes (Eq. 7, 8 and 11), and Fourier adaptation of the source."""

import torch
from torch import Tensor

from raysegda.models.layers import resize
from raysegda.parts.base import Group, Part


def swap_amplitude(content: Tensor, style: Tensor, band: Tensor | float) -> Tensor:
    """`content` with `style`'s amplitudes at frequencies up to `band` times each side."""
    height, width = content.shape[-2:]
    spectrum = torch.fft.rfft2(content)
    rows = torch.arange(height, device=content.device)[:, None]
    columns = torch.arange(width // 2 + 1, device=content.device)
    low = (torch.minimum(rows, height - rows) <= band * height) & (columns <= band * width)
    swapped = torch.fft.rfft2(resize(style, (height, width))).abs() * torch.where(
        spectrum == 0, 1, spectrum.sgn()
    )
    return torch.fft.irfft2(torch.where(low, swapped, spectrum), (height, width))


class FourierAdaptation(Part):
    """Works on raw pixels: once normalised, a dark image's mean would sit in the phase."""

    def prepare(self, group: Group) -> None:
        band = self.config.fourier.band
        group.source.images = swap_amplitude(group.source.images, group.target, band)
