"""Trading time for memory, and start-up time for speed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from raysegda.config.schema import Config
from raysegda.models.layers import blocks
from raysegda.models.segmenter import Segmenter


def recompute_activations(student: Segmenter) -> None:
    """Keep only each block's input, and compute the rest again in the backward pass."""
    for block in [*(list(blocks(student.encoder)) or [student.encoder]), student.head]:
        block.forward = partial(_checkpointed, block, block.forward)


def _checkpointed(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    contexts = lambda: (nullcontext(), _statistics_kept(block))  # noqa: E731
    return checkpoint(forward, *args, use_reentrant=False, context_fn=contexts, **kwargs)


@contextmanager
def _statistics_kept(block: nn.Module) -> Iterator[None]:
    """BatchNorm must not count the same batch twice, so the repeat updates copies."""
    norms = [m for m in block.modules() if isinstance(m, nn.BatchNorm2d)]
    kept = [(norm, *entry) for norm in norms for entry in norm.named_buffers()]
    for norm, name, buffer in kept:
        setattr(norm, name, buffer.clone())
    try:
        yield
    finally:
        for norm, name, buffer in kept:
            setattr(norm, name, buffer)


def compile_network(module: nn.Module, graphs: bool) -> None:
    """In place, so that the names of the weights stay as they are."""
    compiled = torch.compile(
        module.forward, dynamic=False, mode="reduce-overhead" if graphs else None
    )
    # A graph's replay overwrites its outputs, which later passes of the step still read.
    copied = lambda *args: tree_map_only(torch.Tensor, torch.clone, compiled(*args))  # noqa: E731
    module.forward = copied if graphs else compiled


def uncompiled(config: Config) -> Any:
    """For frames of any size, each of which would be compiled anew."""
    return torch.compiler.set_stance("force_eager") if config.train.compile else nullcontext()
