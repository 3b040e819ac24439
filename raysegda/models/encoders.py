"""Encoders: normalised images in, feature maps out, finest first."""

from pathlib import Path

import timm
from torch import Tensor, nn

from raysegda.errors import InputError, suggestion
from raysegda.models.weights import hub_file, load_exactly, read_tensors

STAGES = 4
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


class TimmEncoder(nn.Module):
    """The last four feature maps of a timm model."""

    def __init__(self, name: str, pretrained: bool | str) -> None:
        super().__init__()
        if not timm.is_model(name):
            raise InputError(
                f"model.encoder: timm has no model {name}.{suggestion(name, timm.list_models())}"
            )
        tensors = None
        try:
            if pretrained:
                file = _timm_weights(name) if pretrained is True else Path(pretrained)
                tensors = read_tensors(file)
            self.network = timm.create_model(
                name,
                pretrained=bool(pretrained),
                pretrained_cfg_overlay={"state_dict": tensors} if pretrained else None,
                features_only=True,
            )
        except (RuntimeError, KeyError) as error:
            if tensors is not None:
                load_exactly(timm.create_model(name), tensors, file)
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
