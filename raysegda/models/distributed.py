"""The few collectives that training needs. Each does nothing on a single worker."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def shard(count: int) -> range:
    """This worker's part of `range(count)`. Every index goes to exactly one worker."""
    return range(rank(), count, world_size())


def all_reduce(tensor: Tensor) -> Tensor:
    """Sum over the workers, in place."""
    if world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


def all_reduce_each(tensors: Sequence[Tensor], scale: float = 1.0) -> None:
    """Replace each tensor by `scale` times its sum over the workers, with one all-reduce."""
    if world_size() == 1 or not tensors:
        return
    flat = all_reduce(torch.cat([tensor.reshape(-1) for tensor in tensors])).mul_(scale)
    for tensor, piece in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(piece.view(tensor.shape))


def gather[T](items: list[T]) -> list[T]:
    """The items that the workers made from `shard(count)`, in index order, on every worker."""
    if world_size() == 1:
        return items
    shares: list[Any] = [None] * world_size()
    dist.all_gather_object(shares, items)
    count = sum(map(len, shares))
    return [shares[index % len(shares)][index // len(shares)] for index in range(count)]


def synchronise_norms(module: nn.Module) -> None:
    """Average BatchNorm's statistics, which each worker gathers from its own groups."""
    norms = [m for m in module.modules() if isinstance(m, nn.BatchNorm2d) and m.training]
    statistics = [b for norm in norms for b in norm.buffers(False) if b.is_floating_point()]
    all_reduce_each(statistics, 1 / world_size())
