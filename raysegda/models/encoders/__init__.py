"""Encoders: normalised images in, feature maps out, finest first."""

import timm

from raysegda.config.migration import IMAGENET
from raysegda.config.plugins import find_class
from raysegda.config.schema import Architecture
from raysegda.models.encoders.base import Encoder
from raysegda.models.encoders.dinov2 import DINOV2, Dinov2Encoder, Dinov2Tokens
from raysegda.models.encoders.generic import TimmEncoder
from raysegda.models.encoders.mit import MIT, MitEncoder
from raysegda.models.encoders.vgg import VGG, DilatedVgg

__all__ = ["Encoder", "build_encoder", "normalisation"]


def build_encoder(architecture: Architecture, pretrained: bool | str) -> Encoder:
    name = architecture.encoder
    if ":" in name:
        return find_class("model.encoder", name, Encoder)(pretrained)
    if name in MIT:
        return MitEncoder(pretrained, name)
    if name in DINOV2:
        return (Dinov2Tokens if architecture.head == "detail" else Dinov2Encoder)(pretrained, name)
    if name == VGG:
        return DilatedVgg(pretrained)
    return TimmEncoder(pretrained, name, dilated=architecture.head == "deeplabv2")


def normalisation(name: str, pretrained: bool | str) -> dict[str, list[float]]:
    """The mean and deviation that the encoder's weights were trained with."""
    own = pretrained and ":" not in name and name not in (*MIT, *DINOV2, VGG)
    try:
        published = timm.get_pretrained_cfg(name) if own else None
    except RuntimeError:  # No such weights. Building the encoder says so.
        published = None
    return {key: list(getattr(published, key)) for key in IMAGENET} if published else IMAGENET
