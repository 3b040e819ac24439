"""Encoders: normalised images in, feature maps out, finest first."""

from pathlib import Path

import timm
from torch import Tensor, nn

from raysegda.errors import InputError, suggestion
from raysegda.models.weights import hub_file

STAGES = 4
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


class TimmEncoder(nn.Module):
    """The last four feature maps of a timm model."""

    def __init__(self, name: str, pretrained: bool) -> None:
        super().__init__()
        if not timm.is_model(name):
            raise InputError(
                f"model.encoder: timm has no model {name}.{suggestion(name, timm.list_models())}"
            )
        try:
            weights = {"file": str(_timm_weights(name))} if pretrained else None
            self.network = timm.create_model(
                name, pretrained=pretrained, pretrained_cfg_overlay=weights, features_only=True
            )
        except RuntimeError as error:
            raise InputError(f"model.encoder: cannot build {name}: {error}") from error
        self.channels: list[int] = self.network.feature_info.channels()[-STAGES:]

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.network(images)[-STAGES:]


def _timm_weights(name: str) -> Path:
    repository = timm.get_pretrained_cfg(name).hf_hub_id
    if not repository:
        raise InputError(
            f"model.encoder: timm has no pretrained weights for {name}. Choose another, "
            "or set model.pretrained=false to train from random weights."
        )
    return hub_file(repository, WEIGHT_FILES)
