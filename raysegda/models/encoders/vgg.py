"""DeepLabV2's VGG-16, as DT-ST builds it: stride 8, and two wide convolutions at the end."""

import timm
from torch import Tensor, nn

from raysegda.models.encoders.base import Encoder, pretrained_tensors
from raysegda.models.weights import load_exactly

VGG = "vgg16_deeplab"
POOL4, POOL5 = 23, 30
WIDTH = 1024


class DilatedVgg(Encoder):
    replayable = True

    def __init__(self, pretrained: bool | str) -> None:
        super().__init__(pretrained)
        features = timm.create_model("vgg16", features_only=True)
        imagenet = nn.Sequential(*features.children())
        if pretrained:
            tensors, file = pretrained_tensors(pretrained, "timm/vgg16.tv_in1k")
            kept = {k.removeprefix("features."): v for k, v in tensors.items() if "features." in k}
            load_exactly(imagenet, kept, file)
        layers = list(imagenet)
        for layer in layers[POOL4:POOL5]:
            if isinstance(layer, nn.Conv2d):
                layer.dilation = layer.padding = (2, 2)
        self.network = nn.Sequential(*layers[:POOL4], *layers[POOL4 + 1 : POOL5])
        for inputs in (512, WIDTH):
            self.network.extend([nn.Conv2d(inputs, WIDTH, 3, padding=4, dilation=4), nn.ReLU(True)])
        self.channels = [WIDTH]

    def forward(self, images: Tensor) -> list[Tensor]:
        return [self.network(images)]
