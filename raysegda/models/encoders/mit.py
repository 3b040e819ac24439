"""SegFormer's Mix Transformer, which is timm's PVTv2 with other widths."""

import math
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any, cast

import torch
import torch.nn.functional as F
from timm.models.pvt_v2 import PyramidVisionTransformerV2, checkpoint_filter_fn
from torch import Tensor, nn

from raysegda.models.encoders.base import Encoder, pretrained_tensors
from raysegda.models.layers import recomputed
from raysegda.models.precision import autocast_dtype
from raysegda.models.weights import Tensors, load_exactly, rename

WIDE = (64, 128, 320, 512)
MIT = {  # widths, depths
    "mit_b0": ((32, 64, 160, 256), (2, 2, 2, 2)),
    "mit_b1": (WIDE, (2, 2, 2, 2)),
    "mit_b2": (WIDE, (3, 4, 6, 3)),
    "mit_b3": (WIDE, (3, 4, 18, 3)),
    "mit_b4": (WIDE, (3, 8, 27, 3)),
    "mit_b5": (WIDE, (3, 6, 40, 3)),
}
DROP_PATH = 0.1
QUERIES_IN_SHARE = 1024

FROM_HUGGING_FACE = {
    r"^(segformer\.)?encoder\.": "",
    r"^patch_embeddings\.0\.": "patch_embed.",
    r"^patch_embeddings\.(\d)\.": r"stages.\1.downsample.",
    r"^layer_norm\.(\d)\.": r"stages.\1.norm.",
    r"^block\.(\d)\.": r"stages.\1.blocks.",
    r"layer_norm_?": "norm",
    r"attention\.self\.query": "attn.q",
    r"attention\.self\.": "attn.",
    r"attention\.output\.dense": "attn.proj",
    r"mlp\.dense": "mlp.fc",
    r"dwconv\.dwconv": "dwconv",
}


class MixFfn(nn.Module):
    """timm's, but without keeping the activation's result, which is a fifth of a block's memory."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.fc1, self.dwconv, self.fc2 = original.fc1, original.dwconv, original.fc2

    def forward(self, tokens: Tensor, size: tuple[int, int]) -> Tensor:
        maps = self.dwconv(self.fc1(tokens).unflatten(1, size).permute(0, 3, 1, 2))
        return recomputed(self._contract, maps.permute(0, 2, 3, 1).flatten(1, 2))

    def _contract(self, tokens: Tensor) -> Tensor:
        return self.fc2(F.gelu(tokens))


class ReducedAttention(nn.Module):
    """timm's, but a GPU learns from the queries in shares.

    The backward kernels spread their work over the keys, of which there are only 256 to a crop.
    """

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.q, self.kv, self.proj = original.q, original.kv, original.proj
        self.sr, self.norm, self.heads = original.sr, original.norm, original.num_heads

    def forward(self, tokens: Tensor, size: tuple[int, int]) -> Tensor:
        count, length, width = tokens.shape
        # Cast once, where autocast would keep a copy for each of the two layers.
        tokens = reduced = tokens.to(autocast_dtype(tokens) or tokens.dtype)
        if self.sr is not None:
            maps = self.sr(tokens.unflatten(1, size).permute(0, 3, 1, 2))
            reduced = self.norm(maps.permute(0, 2, 3, 1).flatten(1, 2))
        queries, pairs = self.q(tokens), self.kv(reduced)
        if queries.is_cuda and queries.requires_grad and length >= 2 * QUERIES_IN_SHARE:
            shares = math.gcd(length, 2 ** int(math.log2(length // QUERIES_IN_SHARE)))
            queries = queries.view(count * shares, -1, width)
            pairs = pairs[:, None].expand(-1, shares, -1, -1).flatten(0, 1)
        keys, values = pairs.unflatten(2, (2, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind(0)
        queries = queries.unflatten(2, (self.heads, -1)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(queries, keys, values)
        return self.proj(mixed.transpose(1, 2).reshape(count, length, width))


class MitBlock(nn.Module):
    """timm's, but given its drop path's draws. One compiled block then serves a whole stage."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.norm1, self.attn = original.norm1, ReducedAttention(original.attn)
        self.norm2, self.mlp = original.norm2, MixFfn(original.mlp)

    def forward(self, tokens: Tensor, size: tuple[int, int], kept: Tensor | None) -> Tensor:
        """`kept` is 2×N×1×1: each branch's factor for each image."""
        for number, (norm, layer) in enumerate([(self.norm1, self.attn), (self.norm2, self.mlp)]):
            branch = layer(norm(tokens), size)
            tokens = tokens + (branch if kept is None else branch * kept[number])
        return tokens


class MitEncoder(Encoder):
    replayable = True

    def __init__(self, pretrained: bool | str, name: str) -> None:
        super().__init__(pretrained)
        widths, depths = MIT[name]
        self.channels = list(widths)
        self.network = PyramidVisionTransformerV2(
            num_classes=0,
            embed_dims=widths,
            depths=depths,
            num_heads=(1, 2, 5, 8),
            mlp_ratios=(4, 4, 4, 4),
        )
        for stage in self.network.stages:
            stage.blocks = nn.ModuleList(map(MitBlock, cast(nn.ModuleList, stage.blocks)))
        self.depth = sum(depths)
        if pretrained:
            tensors, file = pretrained_tensors(pretrained, f"nvidia/{name.replace('_', '-')}")
            load_exactly(self.network, in_timm_layout(tensors), file)

    def forward(self, images: Tensor) -> list[Tensor]:
        maps, features, draws = images, [], self._drop_path(images)
        for stage in cast(Iterable[Any], self.network.stages):
            maps = (stage.downsample or self.network.patch_embed)(maps)
            size, tokens = (maps.shape[1], maps.shape[2]), maps.flatten(1, 2)
            for block in stage.blocks:
                tokens = block(tokens, size, next(draws))
            maps = stage.norm(tokens).unflatten(1, size).permute(0, 3, 1, 2)
            features.append(maps)
        return features

    def _drop_path(self, images: Tensor) -> Iterator[Tensor | None]:
        """For each block. The chance to drop a branch rises from none to `DROP_PATH`."""
        if not self.training:
            return repeat(None)
        keep = 1 - torch.linspace(0, DROP_PATH, self.depth, device=images.device)
        draws = torch.rand(2, len(images), 1, 1, self.depth, device=images.device)
        factors = ((draws < keep) / keep).to(autocast_dtype(images) or images.dtype)
        return iter(factors.movedim(-1, 0).contiguous())


def in_timm_layout(tensors: Tensors) -> Tensors:
    """From NVIDIA's own layout or Hugging Face's, without the ImageNet classifier."""
    tensors = {k: v for k, v in tensors.items() if not k.startswith(("head.", "classifier."))}
    if not any("patch_embeddings." in key for key in tensors):
        return checkpoint_filter_fn(tensors, nn.Identity())
    tensors = rename(tensors, FROM_HUGGING_FACE)
    for key in [key for key in tensors if ".attn.key." in key]:
        if (value := key.replace(".key.", ".value.")) in tensors:
            tensors[key.replace(".key.", ".kv.")] = torch.cat(
                [tensors.pop(key), tensors.pop(value)]
            )
    return tensors
