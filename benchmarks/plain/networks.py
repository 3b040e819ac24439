"""DAFormer, HRDA and DeepLabV2 from stock layers. Each returns logits and the last features."""

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import SegformerConfig, SegformerModel

CLASSES, WIDTH = 19, 256
WIDTHS, DEPTHS = [64, 128, 320, 512], [3, 6, 40, 3]


def resize(maps: Tensor, size: tuple[int, ...], corners: bool = False) -> Tensor:
    return F.interpolate(maps, size, mode="bilinear", align_corners=corners)


def unit(inputs: int, outputs: int, kernel: int = 1, dilation: int = 1) -> nn.Module:
    padding, groups = dilation * (kernel // 2), inputs if dilation > 1 else 1
    conv = nn.Conv2d(inputs, outputs, kernel, 1, padding, dilation, groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class MitB5(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        config = SegformerConfig(hidden_sizes=WIDTHS, depths=DEPTHS, attn_implementation="eager")
        self.network = SegformerModel(config)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return self.network(images, output_hidden_states=True).hidden_states


class Head(nn.Module):
    def __init__(self, context_aware: bool) -> None:
        super().__init__()
        self.project = nn.ModuleList(nn.Linear(width, WIDTH) for width in WIDTHS)
        self.branches = nn.ModuleList([unit(4 * WIDTH, WIDTH)])
        for dilation in (6, 12, 18) if context_aware else ():
            depthwise = unit(4 * WIDTH, 4 * WIDTH, 3, dilation)
            self.branches.append(nn.Sequential(depthwise, unit(4 * WIDTH, WIDTH)))
        self.fuse = unit(4 * WIDTH, WIDTH, 3) if context_aware else nn.Identity()
        self.classify = nn.Sequential(nn.Dropout2d(0.1), nn.Conv2d(WIDTH, CLASSES, 1))

    def forward(self, features: tuple[Tensor, ...]) -> Tensor:
        size, projected = features[0].shape[2:], []
        for project, maps in zip(self.project, features, strict=True):
            tokens = project(maps.flatten(2).transpose(1, 2))
            maps = tokens.transpose(1, 2).contiguous().unflatten(2, maps.shape[2:])
            projected.append(maps if maps.shape[2:] == size else resize(maps, size))
        stacked = torch.cat(projected, 1)
        return self.classify(self.fuse(torch.cat([b(stacked) for b in self.branches], 1)))


class DAFormer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.head = MitB5(), Head(context_aware=True)

    def encoder_input(self, images: Tensor) -> Tensor:
        return images

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.encoder(images)
        return self.head(features), features[-1]


class Hrda(DAFormer):
    """The student adds one detail window to the context, and the teacher nine."""

    def __init__(self) -> None:
        super().__init__()
        self.attention = Head(context_aware=False)

    def encoder_input(self, images: Tensor) -> Tensor:
        return resize(images, (images.shape[2] // 2, images.shape[3] // 2))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.encoder(self.encoder_input(images))
        context, attention = self.head(features), self.attention(features).sigmoid()
        side = images.shape[2] // 2
        starts = [side // 2] if torch.is_grad_enabled() else [0, side // 2, side]
        corners = [(top, left) for top in starts for left in starts]
        crops = torch.cat([images[..., y : y + side, x : x + side] for y, x in corners])
        detail, count = 0, 0
        for (y, x), piece in zip(corners, self.head(self.encoder(crops)).split(2), strict=True):
            padding = [margin // 4 for margin in (x, side - x, y, side - y)]
            detail = detail + F.pad(piece, padding)
            count = count + F.pad(torch.ones_like(piece[:, :1]), padding)
        size = detail.shape[2:]
        attention = attention * F.interpolate(count.clamp(max=1), attention.shape[2:])
        fused = resize(attention, size) * detail / count.clamp(min=1)
        return fused + resize((1 - attention) * context, size), features[-1]


class DeepLabV2(nn.Module):
    """With BatchNorm frozen, as in DT-ST."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = timm.create_model("resnet101", output_stride=8, num_classes=0).eval()
        for module in self.encoder.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.requires_grad_(False)
        self.branches = nn.ModuleList(nn.Conv2d(2048, CLASSES, 3, 1, d, d) for d in (6, 12, 18, 24))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.encoder.forward_features(images)
        return sum(branch(features) for branch in self.branches), features
