"""Parameter groups and the learning-rate schedule."""

import torch
from torch import nn

from raysegda.config.schema import Config

WARMUP_START = 1e-6
SGD_MOMENTUM = 0.9


def build_optimiser(config: Config, encoder: nn.Module, whole: nn.Module) -> torch.optim.Optimizer:
    """Everything in `whole` outside the encoder learns at the head's rate."""
    settings = config.optim
    norms = {p for m in encoder.modules() if isinstance(m, nn.LayerNorm) for p in m.parameters()}
    pretrained = set(encoder.parameters())
    trained = [p for p in whole.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p in pretrained and p not in norms], "factor": 1.0},
        {"params": [p for p in trained if p in norms], "factor": 1.0, "weight_decay": 0.0},
        {"params": [p for p in trained if p not in pretrained], "factor": settings.head_lr_factor},
    ]
    if settings.kind == "sgd":
        sgd = torch.optim.SGD(
            groups, settings.lr, SGD_MOMENTUM, weight_decay=settings.weight_decay, fused=True
        )
        # Fused SGD would leave these uninitialised if loss scaling skipped its first step.
        for parameter in trained:
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return sgd
    return torch.optim.AdamW(groups, settings.lr, weight_decay=settings.weight_decay, fused=True)


def learning_rate(config: Config, step: int) -> float:
    """The encoder's rate: linear warm-up times polynomial decay."""
    warmup = 1 - max(0.0, 1 - step / config.warmup_steps) * (1 - WARMUP_START)
    remaining = 1 - step / (config.optim.horizon * config.train.steps)
    return config.optim.lr * warmup * remaining**config.optim.power
