"""Heads: feature maps in; logits and the features they were read from out."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raysegda.config.schema import Architecture
from raysegda.models.layers import ConvBnRelu, classifier, resize

DROPOUT = 0.1
ASPP_DILATIONS = (6, 12, 18)


class MlpFusion(nn.Module):
    """SegFormer's decoder: project each map, resize, concatenate, then one 1×1 convolution.

    All of that is linear, so each map's slice of the convolution is folded into its projection
    and applied before resizing. The result is the same, and the concatenation never exists.
    """

    def __init__(self, channels: Sequence[int], width: int) -> None:
        super().__init__()
        self.project = nn.ModuleList(nn.Linear(count, width) for count in channels)
        self.fuse = ConvBnRelu(width * len(channels), width)

    def term(self, index: int, features: Tensor) -> Tensor:
        """Input `index`'s share of the fused map, at its own resolution."""
        projection = self.project[index]
        assert isinstance(projection, nn.Linear)
        with torch.autocast(features.device.type, enabled=False):
            fuse = self.fuse.conv.weight.flatten(1).split(projection.out_features, 1)[index]
            weight, bias = fuse @ projection.weight, fuse @ projection.bias
        return F.linear(features.permute(0, 2, 3, 1), weight, bias).permute(0, 3, 1, 2)

    def total(self, features: Sequence[Tensor]) -> Tensor:
        fused = self.term(0, features[0])
        for index in range(1, len(features)):
            fused = fused + resize(self.term(index, features[index]), fused.shape[-2:])
        return fused

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        return self.fuse.activate(self.total(features))


class ContextFusion(nn.Module):
    """DAFormer's decoder: depthwise-separable dilated branches over the concatenated maps."""

    def __init__(self, channels: Sequence[int], width: int) -> None:
        super().__init__()
        self.project = nn.ModuleList(nn.Linear(count, width) for count in channels)
        stacked = width * len(channels)
        self.branches = nn.ModuleList([ConvBnRelu(stacked, width)])
        for dilation in ASPP_DILATIONS:
            depthwise = ConvBnRelu(stacked, stacked, 3, dilation=dilation, groups=stacked)
            self.branches.append(nn.Sequential(depthwise, ConvBnRelu(stacked, width)))
        self.bottleneck = ConvBnRelu(width * len(self.branches), width, 3)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        size = features[0].shape[-2:]
        projected = [
            resize(project(maps.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), size)
            for project, maps in zip(self.project, features, strict=True)
        ]
        stacked = torch.cat(projected, 1)
        return self.bottleneck(torch.cat([branch(stacked) for branch in self.branches], 1))


class FusionHead(nn.Module):
    def __init__(self, fusion: nn.Module, width: int, class_count: int) -> None:
        super().__init__()
        self.width = width
        self.fusion = fusion
        self.dropout = nn.Dropout2d(DROPOUT)
        self.classifier = classifier(width, class_count)

    def forward(self, features: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        hidden = self.fusion(features)
        return self.classifier(self.dropout(hidden)), hidden


class DeepLabHead(nn.Module):
    """DeepLabV2: a sum of dilated classifiers on the last feature map."""

    def __init__(self, inputs: int, dilations: Sequence[int], class_count: int) -> None:
        super().__init__()
        self.width = inputs
        self.branches = nn.ModuleList(classifier(inputs, class_count, 3, d) for d in dilations)

    def forward(self, features: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        logits = [branch(features[-1]).float() for branch in self.branches]
        return sum(logits[1:], logits[0]), features[-1]


def build_head(
    kind: str, architecture: Architecture, channels: Sequence[int], class_count: int
) -> FusionHead | DeepLabHead:
    if kind == "deeplabv2":
        return DeepLabHead(channels[-1], architecture.dilations, class_count)
    fusion = {"mlp": MlpFusion, "daformer": ContextFusion}[kind](channels, architecture.width)
    return FusionHead(fusion, architecture.width, class_count)
