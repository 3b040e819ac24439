"""Small pieces that several networks share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"


def resize(maps: Tensor, size: Sequence[int], align_corners: bool = False) -> Tensor:
    # An exported graph also serves sizes that differ where the example's happen to be equal.
    if not torch.compiler.is_exporting() and tuple(maps.shape[-2:]) == tuple(size):
        return maps
    if maps.is_cuda and maps.element_size() == 2:
        return resize_by_products(maps, size, align_corners)
    return F.interpolate(maps, tuple(size), mode="bilinear", align_corners=align_corners)


def resize_by_products(maps: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
    """CUDA's own resize needs the maps in fp32, and adds up its gradient one atomic at a time."""

    def weights(old: int, new: int) -> Tensor:
        identity = torch.eye(old, device=maps.device)[None, None]
        matrix = F.interpolate(identity, (new, old), mode="bilinear", align_corners=align_corners)
        return matrix[0, 0].to(maps.dtype)

    count, channels, height, width = maps.shape
    rows = maps.permute(0, 2, 3, 1).reshape(count * height, width, channels)
    rows = torch.bmm(weights(width, size[1]).expand(len(rows), -1, -1), rows)
    whole = torch.bmm(weights(height, size[0]).expand(count, -1, -1), rows.view(count, height, -1))
    return whole.view(count, size[0], size[1], channels).permute(0, 3, 1, 2)


def stretch_to_multiple(images: Tensor, multiple: int) -> Tensor:
    return resize(images, [multiple * -(-side // multiple) for side in images.shape[-2:]])


def channels_last(maps: Tensor) -> Tensor:
    return maps.contiguous(memory_format=torch.channels_last)


def as_images(pixels: Tensor) -> Tensor:
    """N×H×W×C frames to N×C×H×W in [0, 1], channels-last. Floats are in that range already."""
    images = pixels.permute(0, 3, 1, 2)
    return images if images.is_floating_point() else images / 255


def pointwise(layer: nn.Linear, maps: Tensor) -> Tensor:
    """A 1×1 convolution, but without a kernel that depends on the number of threads."""
    return layer(maps.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def dilated_depthwise(maps: Tensor, weight: Tensor, dilation: int) -> Tensor:
    """3×3. Neither oneDNN nor cuDNN has a quick kernel for it, but both do without the dilation.

    With d neighbouring pixels taken as the channels of one, and d neighbouring rows laid side by
    side, pixels that were d apart are neighbours. A block of zeros keeps the rows apart.
    """
    count, channels, height, width = maps.shape
    if torch.compiler.is_exporting():
        return F.conv2d(maps, weight, None, 1, dilation, dilation, channels)
    padding = 0, 0, 0, -width % dilation + dilation, 0, -height % dilation
    padded = F.pad(maps.permute(0, 2, 3, 1), padding).contiguous()
    folded = padded.view(count, padded.shape[1] // dilation, -1, dilation * channels)
    weight = weight.repeat(dilation, 1, 1, 1)
    result = F.conv2d(folded.permute(0, 3, 1, 2), weight, padding=1, groups=len(weight))
    unfolded = result.permute(0, 2, 3, 1).reshape(padded.shape)
    return unfolded[:, :height, :width].permute(0, 3, 1, 2)


def blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The innermost repeated units, such as a transformer's or a ResNet's blocks."""
    for child in module.children():
        inner = list(blocks(child))
        listed = isinstance(module, nn.Sequential | nn.ModuleList)
        kind = type(child)
        is_unit = kind.__name__.endswith(("Block", "Bottleneck", "Residual"))
        is_unit |= kind.__module__.startswith("transformers.") and kind.__name__.endswith("Layer")
        yield from inner or ([child] if listed and is_unit else [])


def recomputed(function: Callable[..., Any], *arguments: Any) -> Any:
    """For cheap work with large results: the backward pass repeats it rather than keep them."""
    if not torch.is_grad_enabled():
        return function(*arguments)
    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)


def added(terms: Iterable[Tensor]) -> Tensor:
    return reduce(torch.add, terms)


class ConvBnRelu(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, 1, groups, bias=False)
        self.bn = nn.BatchNorm2d(outputs)
        nn.init.kaiming_normal_(self.conv.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, maps: Tensor) -> Tensor:
        return self.activate(self.conv(maps))

    def of_pieces(self, pieces: Sequence[Tensor]) -> Tensor:
        """The same as of their concatenation, which is never made."""
        weights = self.conv.weight.chunk(len(pieces), 1)
        # With AVX2, a large 3×3 convolution's weight gradient takes 2.5× as long in channels-last.
        learning_on_avx2 = AVX2 and pieces[0].is_cpu and pieces[0].requires_grad
        laid = Tensor.contiguous if learning_on_avx2 and self.conv.padding[0] else channels_last
        return self.activate(
            added(
                F.conv2d(laid(piece), laid(weight), padding=self.conv.padding)
                for piece, weight in zip(pieces, weights, strict=True)
            )
        )

    def activate(self, maps: Tensor) -> Tensor:
        # BatchNorm is several times slower on a tensor that is not dense.
        return F.relu(self.bn(channels_last(maps)), inplace=True)


def classifier(inputs: int, outputs: int, kernel: int = 1, dilation: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, kernel, padding=dilation * (kernel // 2), dilation=dilation)
    nn.init.normal_(layer.weight, std=0.01)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


class OneDnnLinear(nn.Linear):
    """For frozen weights. On AMD's processors, torch's own fp32 product is up to 3× slower."""

    def forward(self, inputs: Tensor) -> Tensor:
        reduced = torch.is_autocast_enabled("cpu") or inputs.dtype != torch.float32
        if reduced or not inputs.is_cpu or not torch.backends.mkldnn.is_available():
            return super().forward(inputs)
        return F.linear(inputs.to_mkldnn(), self.weight, self.bias).to_dense()
