"""A user's own networks, with the habits of such code."""

import torch
import torch.nn.functional as F
from torch import nn

from raysegda.data.scenes import CLASSES


class Net(nn.Module):
    """Holds a layer under two names, calls `view`, needs even halves, and returns a mapping."""

    def __init__(self, channels=3, outputs=None):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(channels, 8, 3, padding=1), nn.BatchNorm2d(8))
        self.first = self.stem[0]
        self.down = nn.Conv2d(8, 8, 4, 4)
        self.last = nn.Conv2d(16, outputs or len(CLASSES), 1)

    def forward(self, images):
        fine = self.stem(images).relu()
        fine = fine.view(len(fine), -1).view(fine.shape)
        coarse = F.interpolate(self.down(fine), scale_factor=4)
        return {"out": self.last(torch.cat([fine, coarse], 1)), "aux": coarse}


class GreyBinary(Net):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self, images):
        return super().forward(images)["out"].sigmoid()


class OneSize(Net):
    def forward(self, images):
        assert images.shape[-2:] == (48, 64), "only 64×48"
        return super().forward(images)


def build() -> nn.Module:
    return Net()


def undeclared():
    raise AssertionError("It was called.")
