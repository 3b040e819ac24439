"""Any timm model that gives feature maps."""

from contextlib import suppress
from functools import partial
from typing import Any

import timm
import torch
from torch import Tensor, nn

from raysegda.errors import InputError, suggestion
from raysegda.models.encoders.base import Encoder, pretrained_tensors
from raysegda.models.encoders.dinov2 import DINOV2
from raysegda.models.encoders.mit import MIT
from raysegda.models.encoders.timm_loading import create_with
from raysegda.models.encoders.vgg import VGG
from raysegda.models.layers import channels_last, stretch_to_multiple
from raysegda.models.weights import Tensors, load_exactly

STAGES = 4
# How timm's transformers are told to take any size. Its convolutional networks know neither.
ANY_SIZE: tuple[dict[str, Any], ...] = (
    {"dynamic_img_size": True, "dynamic_img_pad": True},
    {"strict_img_size": False},
)
# Height and width: odd after every halving, whether that rounds up or down.
AWKWARD_SIZE = 129, 191
SIZE_STEPS = 1, 2, 4, 8, 16, 32, 64
SIZE_ERRORS = RuntimeError, AssertionError, ValueError
SIMD_CHANNELS = 16
REPLAYABLE = ["resnet", "convnext"]  # timm's families that have run as CUDA graphs


class TimmEncoder(Encoder):
    """The last four maps. `dilated` keeps the last at stride 8, for DeepLab."""

    def __init__(self, pretrained: bool | str, name: str, dilated: bool) -> None:
        super().__init__(pretrained)
        if not timm.is_model(name):
            hint = suggestion(name, [*MIT, *DINOV2, VGG, *timm.list_models()])
            raise InputError(f"model.encoder: timm has no model {name}.{hint}")
        options: dict[str, Any] = {"output_stride": 8} if dilated else {}
        create, tensors = partial(_create, name, **options), None
        try:
            if pretrained:
                tensors, file = pretrained_tensors(pretrained, _repository(name, pretrained))
                self.network, filled, surplus = create_with(create, tensors)
                # timm's own files may hold layers that it no longer builds.
                foreign = {} if pretrained is True else _foreign(name, surplus)
                load_exactly(self.network, filled | foreign, file)
            else:
                self.network = create()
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
        self.size_step = 32 if self.windowed else _size_step(self.network)
        subsample_first(self.network)
        self.replayable = timm.models.is_model_in_modules(name, REPLAYABLE)

    def forward(self, images: Tensor) -> list[Tensor]:
        features = self.network(stretch_to_multiple(images, self.size_step))[-STAGES:]
        return [maps.permute(0, 3, 1, 2) for maps in features] if self.windowed else features


def _create(name: str, **options: Any) -> Any:
    for any_size in ANY_SIZE:
        with suppress(TypeError):
            return timm.create_model(name, features_only=True, **options, **any_size)
    return timm.create_model(name, features_only=True, **options)


def _size_step(network: nn.Module) -> int:
    """Networks that join maps of different strides, as HRNet does, need sides that halve evenly."""
    network.eval()
    try:
        for step in SIZE_STEPS:
            with torch.no_grad(), suppress(*SIZE_ERRORS):
                network(stretch_to_multiple(torch.zeros(1, 3, *AWKWARD_SIZE), step))
                return step
        return 1  # It takes only some sizes, and is refused before training.
    finally:
        network.train()


def subsample_first(network: nn.Module) -> None:
    """In channels-last, torch's CPU gradient of a narrow, strided 1×1 convolution corrupts memory.

    Dropping the pixels that it skips, and then not striding, gives the same result.
    """
    for layer in network.modules():
        if (
            isinstance(layer, nn.Conv2d)
            and (layer.kernel_size, layer.padding) == ((1, 1), (0, 0))
            and max(layer.stride) > 1
            and layer.in_channels // layer.groups < SIMD_CHANNELS
        ):
            layer.register_forward_pre_hook(partial(_subsampled, layer.stride))
            layer.stride = 1, 1


def _subsampled(stride: tuple[int, ...], layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return channels_last(inputs[0][..., :: stride[0], :: stride[1]])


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
