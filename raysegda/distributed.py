"""The few collectives that training needs. Each does nothing on a single worker."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def my_share(count: int) -> range:
    """This worker's part of `range(count)`. Every index goes to exactly one worker."""
    return range(rank(), count, world_size())


def total(tensor: Tensor) -> Tensor:
    """Sum over the workers, in place."""
    if world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


def total_each(tensors: Sequence[Tensor], scale: float = 1.0) -> None:
    """Replace each tensor by `scale` times its sum over the workers, with one all-reduce."""
    if world_size() == 1 or not tensors:
        return
    flat = total(torch.cat([tensor.reshape(-1) for tensor in tensors])).mul_(scale)
    for tensor, piece in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(piece.view(tensor.shape))
