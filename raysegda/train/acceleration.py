"""Trading time for memory, and start-up time for speed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from raysegda.config.schema import Config
from raysegda.models.layers import blocks
from raysegda.models.replay import Replayed, replayable
from raysegda.models.segmenter import Segmenter

COMPILED_VARIANTS = 64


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


class Acceleration:
    """Compiles and replays networks, within a step alone. Outside it, frames are of any size."""

    def __init__(self, config: Config, networks: Sequence[nn.Module], device: torch.device) -> None:
        """`networks` are segmenters, or encoders on their own."""
        self._forwards: dict[nn.Module, Callable[..., Any]] = {}
        self._compiles = bool(config.train.compile)
        replayed = [n for n in networks if replays(config, device) and replayable(n)]
        self.replays = bool(replayed)
        # Blocks are alike, so that one of each size is compiled, in a tenth of the time.
        for piece in _pieces(networks) if self._compiles else []:
            for unit in list(blocks(piece)) or [piece]:
                self._forwards[unit] = torch.compile(unit.forward, dynamic=False)
        pool = torch.cuda.graph_pool_handle() if replayed else None
        with self.applied():
            graphs = {piece: Replayed(piece, pool=pool) for piece in _pieces(replayed)}
        self._forwards |= graphs

    @contextmanager
    def applied(self) -> Iterator[None]:
        own = {module: vars(module).get("forward") for module in self._forwards}
        for module, forward in self._forwards.items():
            vars(module)["forward"] = forward
        try:
            with _room_to_compile() if self._compiles else nullcontext():
                yield
        finally:
            for module, before in own.items():
                del vars(module)["forward"]
                vars(module).update({"forward": before} if before else {})


def replays(config: Config, device: torch.device) -> bool:
    """Recomputing needs the host's random state, and a plugged-in part may hook into a network."""
    train = config.train
    asked = train.graphs or train.compile == "graphs"
    return asked and device.type == "cuda" and not (train.recompute or config.parts)


def _pieces(networks: Sequence[nn.Module]) -> list[nn.Module]:
    """What lies between them, such as HRDA's window, may differ from step to step."""
    pieces = (p for n in networks for p in (n.children() if isinstance(n, Segmenter) else [n]))
    return [piece for piece in pieces if not getattr(piece, "frozen", False)]


def _room_to_compile() -> Any:
    """One kind of block comes in several sizes, for the student and for the teacher."""
    return torch._dynamo.config.patch(recompile_limit=COMPILED_VARIANTS)
