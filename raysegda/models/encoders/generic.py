"""Any timm model that gives feature maps."""

from contextlib import suppress
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import timm
from torch import Tensor, nn

from raysegda.errors import InputError, suggestion
from raysegda.models.encoders.base import Encoder, pretrained_tensors
from raysegda.models.encoders.dinov2 import DINOV2
from raysegda.models.encoders.mit import MIT
from raysegda.models.encoders.vgg import VGG
from raysegda.models.layers import stretch_to_multiple
from raysegda.models.weights import Tensors, load_exactly

STAGES = 4
# How timm's transformers are told to take any size. Its convolutional networks know neither.
ANY_SIZE: tuple[dict[str, Any], ...] = (
    {"dynamic_img_size": True, "dynamic_img_pad": True},
    {"strict_img_size": False},
)


class TimmEncoder(Encoder):
    """The last four maps. `dilated` keeps the last at stride 8, for DeepLab."""

    def __init__(self, pretrained: bool | str, name: str, dilated: bool) -> None:
        super().__init__(pretrained)
        if not timm.is_model(name):
            hint = suggestion(name, [*MIT, *DINOV2, VGG, *timm.list_models()])
            raise InputError(f"model.encoder: timm has no model {name}.{hint}")
        options: dict[str, Any] = {"output_stride": 8} if dilated else {}
        tensors = None
        try:
            if pretrained:
                tensors, file = pretrained_tensors(pretrained, _repository(name, pretrained))
                self.network, converted, surplus = _create_and_convert(name, options, tensors)
                # timm's own files may hold layers that it no longer builds.
                foreign = {} if pretrained is True else _foreign(name, surplus)
                load_exactly(self.network, converted | foreign, file)
            else:
                self.network = _create(name, options)
        except (RuntimeError, KeyError, TypeError, AssertionError) as error:
            if tensors is not None:
                load_exactly(timm.create_model(name), tensors, file)
            purpose = " at stride 8 for model.head=deeplabv2" if dilated else ""
            raise InputError(
                f"model.encoder: timm cannot give features of {name}{purpose} ({error}). "
                "Choose another encoder."
            ) from error
        self.channels = self.network.feature_info.channels()[-STAGES:]
        # Swin and its kin give N×H×W×C, and need whole patches.
        self.windowed = getattr(self.network, "output_fmt", "NCHW") == "NHWC"

    def forward(self, images: Tensor) -> list[Tensor]:
        if not self.windowed:
            return self.network(images)[-STAGES:]
        features = self.network(stretch_to_multiple(images, 32))[-STAGES:]
        return [maps.permute(0, 3, 1, 2) for maps in features]


def _create(name: str, options: dict[str, Any]) -> Any:
    for any_size in ANY_SIZE:
        with suppress(TypeError):
            return timm.create_model(name, features_only=True, **options, **any_size)
    return timm.create_model(name, features_only=True, **options)


def _create_and_convert(
    name: str, options: dict[str, Any], tensors: Tensors
) -> tuple[Any, Tensors, Tensors]:
    """The network; `tensors` under its names; and those that timm has no place for.

    timm knows each model's published layouts, but would load only what happens to match, without
    an error. So its converted tensors are taken at the point where it would load them.
    """
    offered: dict[Tensor, Tensor] = {}
    surplus: Tensors = {}

    def take(model: nn.Module, converted: Tensors, **_: Any) -> Any:
        own = model.state_dict(keep_vars=True)
        offered.update({own[key]: value for key, value in converted.items() if key in own})
        surplus.update({key: value for key, value in converted.items() if key not in own})
        return SimpleNamespace(missing_keys=[], unexpected_keys=[])

    source = {"pretrained": True, "pretrained_cfg_overlay": {"state_dict": tensors}}
    with patch.object(nn.Module, "load_state_dict", take):
        network = _create(name, options | source)
    places = network.state_dict(keep_vars=True).items()
    return network, {key: offered[own] for key, own in places if own in offered}, surplus


def _foreign(name: str, surplus: Tensors) -> Tensors:
    """Those that are not the classifier's either, such as a deeper model's further blocks."""
    whole = timm.create_model(name).state_dict() if surplus else {}
    return {key: value for key, value in surplus.items() if key not in whole}


def _repository(name: str, pretrained: bool | str) -> str:
    repository = timm.get_pretrained_cfg_value(name, "hf_hub_id") or ""
    if pretrained is True and not repository:
        raise InputError(
            f"model.encoder: timm has no pretrained weights for {name}. Choose another, "
            "or set model.pretrained=false to train from random weights."
        )
    return repository
