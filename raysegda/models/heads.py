"""Heads: feature maps in; logits and the features they were read from out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raysegda.config.schema import Architecture
from raysegda.models.layers import (
    ConvBnRelu,
    added,
    channels_last,
    classifier,
    dilated_depthwise,
    recomputed,
    resize,
)
from raysegda.models.losses import Criterion
from raysegda.models.windows import Window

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


class SeparableBranch(nn.Sequential):
    """A dilated depthwise unit, then a pointwise one.

    Up to the sum of the pointwise convolution no channel sees another, so that is done for one
    piece of the input at a time, which stays in the processor's cache.
    """

    def __init__(self, inputs: int, outputs: int, dilation: int) -> None:
        super().__init__(ConvBnRelu(inputs, inputs, 3, groups=inputs), ConvBnRelu(inputs, outputs))
        self.dilation = dilation

    def of_pieces(self, pieces: Sequence[Tensor]) -> Tensor:
        depthwise, pointwise = cast(Iterable[ConvBnRelu], self)
        norm, count = depthwise.bn, len(pieces)
        own = depthwise.conv.weight, norm.weight, norm.bias, pointwise.conv.weight.transpose(0, 1)
        running = cast(list[Tensor], [norm.running_mean, norm.running_var])
        # As in BatchNorm itself, no momentum means a plain average.
        seen = cast(Tensor, norm.num_batches_tracked).add_(norm.training)
        momentum = 1 / int(seen) if norm.momentum is None else norm.momentum
        term = partial(self._term, training=norm.training, momentum=momentum, epsilon=norm.eps)
        sliced = [tensor.chunk(count) for tensor in (*own, *(r.clone() for r in running))]
        terms, *updated = zip(*map(partial(recomputed, term), pieces, *sliced), strict=True)
        for statistic, chunks in zip(running, updated, strict=True):
            statistic.copy_(torch.cat(chunks))
        return pointwise.activate(added(terms))

    def _term(self, *tensors: Tensor, training: bool, momentum: float, epsilon: float) -> Any:
        piece, kernel, scale, shift, mix, mean, variance = tensors
        mean, variance = mean.clone(), variance.clone()  # A repeat must not count the batch again.
        maps = channels_last(dilated_depthwise(piece, kernel, self.dilation))
        maps = F.batch_norm(maps, mean, variance, scale, shift, training, momentum, epsilon)
        mixed = maps.relu_().permute(0, 2, 3, 1) @ mix.flatten(1)
        return mixed.permute(0, 3, 1, 2), mean, variance


class ContextFusion(nn.Module):
    """DAFormer's decoder: depthwise-separable dilated branches over the concatenated maps."""

    def __init__(self, channels: Sequence[int], width: int) -> None:
        super().__init__()
        self.project = nn.ModuleList(nn.Linear(count, width) for count in channels)
        stacked = width * len(channels)
        self.branches = nn.ModuleList([ConvBnRelu(stacked, width)])
        self.branches.extend(SeparableBranch(stacked, width, d) for d in ASPP_DILATIONS)
        self.bottleneck = ConvBnRelu(width * len(self.branches), width, 3)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        size = features[0].shape[-2:]
        projected = [
            resize(project(maps.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), size)
            for project, maps in zip(self.project, features, strict=True)
        ]
        branches = cast(Iterable[ConvBnRelu | SeparableBranch], self.branches)
        return self.bottleneck.of_pieces([branch.of_pieces(projected) for branch in branches])


@dataclass
class Output:
    logits: Tensor  # fp32, at the head's resolution
    features: list[Tensor]  # the encoder's
    hidden: Tensor  # what the classifier saw
    coarse: Tensor | None = None  # the detail head's logits from the features alone
    detail: "tuple[Output, Window] | None" = None  # HRDA's detail scale, and its pixels

    def detach(self) -> "Output":
        features = [maps.detach() for maps in self.features]
        return Output(self.logits.detach(), features, self.hidden.detach())


class Head(nn.Module):
    """`forward` takes the encoder's maps and the images, in [0, 1], and gives an `Output`."""

    width: int  # of `Output.hidden`

    def loss(self, output: Output, labels: Tensor, weights: Tensor, criterion: Criterion) -> Tensor:
        return criterion(output.logits, labels, weights)


class FusionHead(Head):
    def __init__(self, fusion: nn.Module, width: int, class_count: int) -> None:
        super().__init__()
        self.width = width
        self.fusion = fusion
        self.dropout = nn.Dropout2d(DROPOUT)
        self.classifier = classifier(width, class_count)

    def forward(self, features: list[Tensor], images: Tensor) -> Output:
        hidden = self.fusion(features)
        return Output(self.classifier(self.dropout(hidden)).float(), features, hidden)


class DeepLabHead(Head):
    """DeepLabV2: a sum of dilated classifiers on the last feature map."""

    def __init__(self, inputs: int, dilations: Sequence[int], class_count: int) -> None:
        super().__init__()
        self.width = inputs
        self.branches = nn.ModuleList(classifier(inputs, class_count, 3, d) for d in dilations)

    def forward(self, features: list[Tensor], images: Tensor) -> Output:
        logits = added(branch(features[-1]).float() for branch in self.branches)
        return Output(logits, features, features[-1])


def build_head(
    kind: str, architecture: Architecture, channels: Sequence[int], class_count: int
) -> Head:
    if kind == "deeplabv2":
        return DeepLabHead(channels[-1], architecture.dilations, class_count)
    fusion = {"mlp": MlpFusion, "daformer": ContextFusion}[kind](channels, architecture.width)
    return FusionHead(fusion, architecture.width, class_count)
