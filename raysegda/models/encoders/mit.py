"""SegFormer's Mix Transformer, which is timm's PVTv2 with other widths."""

from typing import Any, cast

import torch
import torch.nn.functional as F
from timm.models.pvt_v2 import PyramidVisionTransformerV2, checkpoint_filter_fn
from torch import Tensor, nn

from raysegda.models.encoders.base import Encoder, pretrained_tensors
from raysegda.models.layers import recomputed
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


class MitEncoder(Encoder):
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
            drop_path_rate=DROP_PATH,
        )
        for stage in self.network.stages:
            for block in cast(nn.ModuleList, stage.blocks):
                block.mlp = MixFfn(block.mlp)
        if pretrained:
            tensors, file = pretrained_tensors(pretrained, f"nvidia/{name.replace('_', '-')}")
            load_exactly(self.network, in_timm_layout(tensors), file)

    def forward(self, images: Tensor) -> list[Tensor]:
        maps, features = self.network.patch_embed(images), []
        for stage in self.network.stages:
            maps = stage(maps)
            features.append(maps)
        return features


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
