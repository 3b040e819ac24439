"""The detail head: an encoder's tokens say what is there, and the pixels say exactly where."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raysegda.models.heads import Head, Output
from raysegda.models.layers import channels_last, pointwise, resize, stretch_to_multiple
from raysegda.models.losses import Criterion, class_shares
from raysegda.models.spectral import MEAN, STD

TOKEN_DROPOUT = 0.2
COARSE_WEIGHT = 0.5
# The pixel branch is this many times narrower than the tokens' hidden layer.
NARROWING = 8
# Keeps a flat area's noise from being blown up to full contrast.
MIN_CONTRAST = 0.01
BAND_PIXELS, HALO = 2**20, 64  # No pixel further away than the halo changes a logit.
COLOUR_MIXING, LOG_GAIN, MAX_NOISE = 0.25, 0.4, 0.012


def local_contrast(images: Tensor) -> Tensor:
    """Each pixel against its surroundings. Light, stain and exposure then hardly matter."""

    def around(maps: Tensor, cells: int) -> Tensor:
        means = F.avg_pool2d(F.avg_pool2d(maps, 4), cells, 1, cells // 2, count_include_pad=False)
        return resize(means, images.shape[-2:])

    images = images.contiguous()  # With three channels, channels-last pooling is slow.
    centred = images - around(images, 5)
    contrast = around(centred.abs().sum(1, keepdim=True), 9) / 3
    return channels_last(centred / (contrast + MIN_CONTRAST))


def recoloured(images: Tensor) -> Tensor:
    """Channels mixed at random, with gain and noise. Like dropout, it follows torch's seed."""
    count, device = len(images), images.device
    mixing = torch.eye(3, device=device) + COLOUR_MIXING * torch.randn(count, 3, 3, device=device)
    mixing *= (LOG_GAIN * torch.randn(count, 1, 1, device=device)).exp()
    pixels = images.permute(0, 2, 3, 1).flatten(1, 2) @ mixing
    # One plane of noise for all images and channels saves most of the draws.
    noise = torch.randn(pixels.shape[1], 1, device=device)
    pixels.addcmul_(noise, MAX_NOISE * torch.rand(count, 1, 3, device=device))
    return pixels.unflatten(1, images.shape[-2:]).permute(0, 3, 1, 2)


def _unit(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    """An even kernel keeps a halved map centred. No BatchNorm, whose statistics are a domain's."""
    convolution = nn.Conv2d(inputs, outputs, 2 + stride, stride, 1)
    nn.init.kaiming_normal_(convolution.weight)
    return nn.Sequential(convolution, nn.ReLU(inplace=True))


class DetailHead(Head):
    """An MLP gives coarse logits from the tokens, and a small U-Net on the pixels corrects them."""

    def __init__(
        self, channels: int, width: int, class_count: int, stride: int, bands: int = 3
    ) -> None:
        super().__init__()
        self.width, self.stride, fine = width, stride, max(width // NARROWING, 4)
        self.bands = bands
        self.dropout = nn.Dropout2d(TOKEN_DROPOUT)
        self.embed = nn.Linear(channels, width)
        self.blend = nn.Conv2d(width, width, 3, padding=1, groups=width, padding_mode="replicate")
        self.classifier, self.context = nn.Linear(width, class_count), nn.Linear(width, 2 * fine)
        self.down = nn.ModuleList([_unit(bands, fine, 2), _unit(fine, 2 * fine, 2)])
        self.middle = _unit(2 * fine, 2 * fine)
        self.lateral, self.up = nn.Linear(2 * fine, fine), _unit(fine, fine)
        self.correction = nn.Linear(fine, class_count * (2 // stride) ** 2)
        nn.init.zeros_(self.correction.weight)

    def forward(self, features: list[Tensor], images: Tensor) -> Output:
        hidden = F.gelu(pointwise(self.embed, self.dropout(features[0])))
        hidden = hidden + self._blended(hidden)
        coarse = pointwise(self.classifier, hidden).float()
        images = stretch_to_multiple(images, 4)
        height, width = images.shape[-2:]
        context = resize(pointwise(self.context, hidden), (height // 4, width // 4))
        if self.training or torch.compiler.is_exporting():
            fine = self._correction(images, context)
        else:
            rows = 4 * max(BAND_PIXELS // width // 4, HALO)
            bands = [self._band(images, context, top, rows) for top in range(0, height, rows)]
            fine = torch.cat(bands, 2) if len(bands) > 1 else bands[0]
        return Output(fine + resize(coarse, fine.shape[-2:]), features, hidden, coarse)

    def _blended(self, hidden: Tensor) -> Tensor:
        if not torch.compiler.is_compiling() or torch.compiler.is_exporting():
            return self.blend(hidden)
        # The compiler expects the wrong layout from the gradient of torch's replicate padding.
        hidden = torch.cat([hidden[:, :, :1], hidden, hidden[:, :, -1:]], 2)
        hidden = torch.cat([hidden[..., :1], hidden, hidden[..., -1:]], 3)
        return F.conv2d(hidden, self.blend.weight, self.blend.bias, groups=self.width)

    def _band(self, images: Tensor, context: Tensor, top: int, rows: int) -> Tensor:
        """The correction for these rows. A large frame is taken in bands, to bound the memory."""
        first, last = max(top - HALO, 0), top + rows + HALO
        fine = self._correction(images[:, :, first:last], context[:, :, first // 4 : last // 4])
        return fine[:, :, (top - first) // self.stride : (top - first + rows) // self.stride]

    def _correction(self, images: Tensor, context: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):
            pixels = channels_last(images[:, :3])
            pixels = local_contrast(recoloured(pixels) if self.training else pixels)
            if self.bands > 3:
                # Further bands keep their level, which is mostly what they are measured for.
                pixels = channels_last(torch.cat([pixels, (images[:, 3:] - MEAN) / STD], 1))
        half = self.down[0](pixels)
        quarter = self.middle(self.down[1](half) + context)
        half = self.up(half + resize(pointwise(self.lateral, quarter), half.shape[-2:]))
        fine = pointwise(self.correction, half).float()
        return F.pixel_shuffle(fine, 2) if self.stride == 1 else fine

    def loss(self, output: Output, labels: Tensor, weights: Tensor, criterion: Criterion) -> Tensor:
        """At the logits' own resolution. The tokens must be right without the pixels too."""
        assert output.coarse is not None
        shares = class_shares(labels, weights, output.logits)
        coarse = F.adaptive_avg_pool2d(shares, (output.coarse.shape[2], output.coarse.shape[3]))
        fine = criterion.on_shares(output.logits.contiguous(), shares)
        return fine + COARSE_WEIGHT * F.cross_entropy(
            output.coarse, coarse, criterion.class_weights
        )
