"""Parameter groups and the learning-rate schedule."""

from collections import defaultdict

import torch
from torch import nn

from raysegda.config.schema import Config
from raysegda.models.layers import blocks
from raysegda.models.tuning import adapters

WARMUP_START = 1e-6
SGD_MOMENTUM = 0.9
ADAPTER_FACTOR = 20.0  # They start from zero, and have few weights to move.


def build_optimiser(config: Config, encoder: nn.Module, whole: nn.Module) -> torch.optim.Optimizer:
    """Everything in `whole` outside the encoder learns at the head's rate."""
    settings = config.optim
    norms = {p for m in encoder.modules() if isinstance(m, nn.LayerNorm) for p in m.parameters()}
    factors = _layer_factors(encoder, settings.layer_decay)
    factors |= dict.fromkeys(adapters(encoder), ADAPTER_FACTOR)
    trained, by_kind = [p for p in whole.parameters() if p.requires_grad], defaultdict(list)
    for parameter in trained:
        decay = 0.0 if parameter in norms else settings.weight_decay
        by_kind[factors.get(parameter, settings.head_lr_factor), decay].append(parameter)
    groups = [
        {"params": parameters, "factor": factor, "weight_decay": decay}
        for (factor, decay), parameters in by_kind.items()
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


def _layer_factors(encoder: nn.Module, decay: float) -> dict[nn.Parameter, float]:
    """1 for the last block and what follows it, and `decay` times less for each block before."""
    units = list(blocks(encoder))
    block_of = {p: number for number, unit in enumerate(units) for p in unit.parameters()}
    factors, number = {}, -1
    for parameter in encoder.parameters():
        number = block_of.get(parameter, number)
        factors[parameter] = decay ** (len(units) - 1 - number)
    return factors


def learning_rate(config: Config, step: int) -> float:
    """The encoder's rate: linear warm-up times polynomial decay."""
    warmup = 1 - max(0.0, 1 - step / config.warmup_steps) * (1 - WARMUP_START)
    remaining = 1 - step / (config.optim.horizon * config.train.steps)
    return config.optim.lr * warmup * remaining**config.optim.power
