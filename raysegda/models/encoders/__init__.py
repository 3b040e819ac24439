"""Encoders: normalised images in, feature maps out, finest first."""

from raysegda.config.plugins import find_class
from raysegda.config.schema import Architecture
from raysegda.models.encoders.base import Encoder
from raysegda.models.encoders.dinov2 import DINOV2, Dinov2Encoder
from raysegda.models.encoders.generic import TimmEncoder
from raysegda.models.encoders.mit import MIT, MitEncoder
from raysegda.models.encoders.vgg import VGG, DilatedVgg

__all__ = ["Encoder", "build_encoder"]


def build_encoder(architecture: Architecture, pretrained: bool | str) -> Encoder:
    name = architecture.encoder
    if ":" in name:
        return find_class("model.encoder", name, Encoder)(pretrained)
    if name in MIT:
        return MitEncoder(pretrained, name)
    if name in DINOV2:
        return Dinov2Encoder(pretrained, name)
    if name == VGG:
        return DilatedVgg(pretrained)
    return TimmEncoder(pretrained, name, dilated=architecture.head == "deeplabv2")
