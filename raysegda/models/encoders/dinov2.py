"""DINOv2: its tokens alone, or with a multi-scale adapter."""

from typing import Any, cast

import timm
import torch
import torch.nn.functional as F
from timm.models.vision_transformer import VisionTransformer, checkpoint_filter_fn
from torch import Tensor, nn

from raysegda.models.encoders.base import Encoder, pretrained_tensors
from raysegda.models.layers import ConvBnRelu, resize
from raysegda.models.weights import load_exactly

DINOV2 = {
    f"dinov2_{size}": f"vit_{size}_patch14_dinov2.lvd142m" for size in ("small", "base", "large")
}
PATCH, STRIDE = 14, 16


def _bicubic(old: int, new: int, like: Tensor) -> Tensor:
    """The new×old matrix of timm's antialiased resize along one side."""
    identity = torch.eye(old, dtype=like.dtype, device=like.device)[None, None]
    return F.interpolate(identity, (new, old), mode="bicubic", antialias=True)[0, 0]


class Transformer(VisionTransformer):
    """Learns its position embedding through matrix products, whose gradients repeat bit for bit.

    CUDA has no such kernel for the gradient of the resize itself.
    """

    def _pos_embed(self, x: Tensor) -> Tensor:
        if not self.training:
            return super()._pos_embed(x)
        table, first = cast(Tensor, self.pos_embed), cast(Tensor, self.cls_token)
        grid = self.patch_embed.grid_size
        with torch.autocast(x.device.type, enabled=False):
            down, across = (_bicubic(*s, table) for s in zip(grid, x.shape[1:3], strict=True))
            positions = across @ (down @ table[0, 1:].view(grid[0], -1)).unflatten(1, (grid[1], -1))
        first = (first + table[:, :1]).expand(len(x), -1, -1)
        return torch.cat([first, (x + positions).flatten(1, 2)], 1)


def _transformer(pretrained: bool | str, name: str) -> VisionTransformer:
    # Weights that are about to be replaced need no careful start, which takes a second.
    options: dict[str, Any] = {"weight_init": "skip"} if pretrained else {}
    network = timm.create_model(DINOV2[name], dynamic_img_size=True, **options)
    network.__class__ = Transformer
    if pretrained:
        tensors, file = pretrained_tensors(pretrained, f"timm/{DINOV2[name]}")
        load_exactly(network, checkpoint_filter_fn(tensors, cast(VisionTransformer, network)), file)
    return cast(VisionTransformer, network)


class Dinov2Tokens(Encoder):
    """The tokens after two thirds of the blocks, which still see texture, and after the last."""

    patch, replayable = PATCH, True

    def __init__(self, pretrained: bool | str, name: str) -> None:
        super().__init__(pretrained)
        self.network = _transformer(pretrained, name)
        depth = len(self.network.blocks)
        self.layers, self.channels = [2 * depth // 3 - 1, depth - 1], [self.network.embed_dim] * 2

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self.network.forward_intermediates(
            images, self.layers, norm=True, intermediates_only=True
        )
        return cast(list[Tensor], maps)


class Dinov2Encoder(Encoder):
    """A ViT has one coarse scale. A small convolutional stem supplies strides 4 and 8, each
    joined with an early layer's tokens; two late layers give the coarse maps.
    """

    replayable = True

    def __init__(self, pretrained: bool | str, name: str) -> None:
        super().__init__(pretrained)
        self.network = _transformer(pretrained, name)
        width, depth = self.network.embed_dim, len(self.network.blocks)
        self.layers = [depth * quarter // 4 - 1 for quarter in (1, 2, 3, 4)]
        fine = width // 8
        self.channels = [fine, 2 * fine, width, width]
        self.stem = nn.ModuleList(
            [
                nn.Sequential(ConvBnRelu(3, fine // 2, 3, 2), ConvBnRelu(fine // 2, fine, 3, 2)),
                ConvBnRelu(fine, 2 * fine, 3, 2),
            ]
        )
        self.lateral = nn.ModuleList(nn.Conv2d(width, count, 1) for count in self.channels[:2])

    def backbone(self) -> nn.Module:
        return self.network

    def forward(self, images: Tensor) -> list[Tensor]:
        # A token per 16 pixels, so that the grid lines up with the other strides.
        size = [PATCH * -(-side // STRIDE) for side in images.shape[-2:]]
        tokens = self.network.forward_intermediates(
            resize(images, size), self.layers, norm=True, intermediates_only=True
        )
        maps, features = images, []
        for stem, lateral, early in zip(self.stem, self.lateral, tokens, strict=False):
            maps = stem(maps)
            features.append(maps + resize(lateral(early), maps.shape[-2:]))
        return [*features, *cast(list[Tensor], tokens)[2:]]
