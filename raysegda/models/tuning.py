"""Training only a part of a pretrained encoder: low-rank adapters, or its late blocks."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from raysegda.errors import InputError
from raysegda.models.layers import blocks
from raysegda.models.weights import Tensors

RANK = 16
LATE_SHARE = 1 / 3


class LowRank(nn.Module):
    """LoRA: adds a product of two thin matrices to a weight. It starts at zero."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        inputs = weight[0].numel()
        self.down = nn.Parameter(torch.randn(RANK, inputs) / inputs**0.5)
        self.up = nn.Parameter(torch.zeros(len(weight), RANK))

    def forward(self, weight: Tensor) -> Tensor:
        with torch.autocast(weight.device.type, enabled=False):
            return weight + (self.up @ self.down).view(weight.shape)


def limit_training(backbone: nn.Module, tune: str) -> None:
    if tune not in ("adapters", "late"):
        return
    if not (units := list(blocks(backbone))):
        raise InputError(f"model.tune={tune} finds no blocks in this encoder. Set model.tune=all.")
    backbone.requires_grad_(False)
    if tune == "late":
        nn.ModuleList(units[-max(1, round(LATE_SHARE * len(units))) :]).requires_grad_(True)
        return
    for layer in [m for unit in units for m in unit.modules()]:
        if isinstance(layer, nn.Linear | nn.Conv2d):
            parametrize.register_parametrization(layer, "weight", LowRank(layer.weight))


def adapters(network: nn.Module) -> set[nn.Parameter]:
    return {p for m in network.modules() if isinstance(m, LowRank) for p in m.parameters()}


@torch.no_grad()
def plain_weights(network: nn.Module) -> Tensors:
    """With adapters folded in, so that a stored model is the same whatever was trained."""
    tensors = {k: v for k, v in network.state_dict().items() if ".parametrizations." not in k}
    adapted = [(name, m) for name, m in network.named_modules() if parametrize.is_parametrized(m)]
    return tensors | {f"{name}.weight": cast(Tensor, layer.weight) for name, layer in adapted}
