"""An encoder of a few thousand weights, so that checkpoints fit in the repository."""

from torch import nn

from raysegda.models.encoders import Encoder


class Small(Encoder):
    def __init__(self, pretrained):
        super().__init__(pretrained)
        self.channels = [8, 8]
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv2d(inputs, 8, side, side), nn.BatchNorm2d(8), nn.ReLU())
            for inputs, side in [(3, 4), (8, 2)]
        )

    def forward(self, images):
        fine = self.stages[0](images)
        return [fine, self.stages[1](fine)]
