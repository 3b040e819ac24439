"""Seeing which weights timm loads.

timm knows each model's published layouts, and converts them only while it creates the model. It
then loads whatever happens to match, without an error.
"""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from raysegda.models.weights import Tensors


class _Copies(TorchFunctionMode):
    """Notes each tensor that this thread copies into, which is how weights are loaded."""

    def __init__(self) -> None:
        super().__init__()
        self.filled: set[Tensor] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.copy_:
            self.filled.add(args[0])
        return func(*args, **(kwargs or {}))


@contextmanager
def _unexpected_keys() -> Iterator[list[str]]:
    """timm tells of them only in its log."""
    keys: list[str] = []

    def take(record: logging.LogRecord) -> bool:
        if found := re.match(r"Unexpected keys \((.*)\) found", record.getMessage()):
            keys.extend(found[1].split(", "))
        return not found

    logger = logging.getLogger("timm.models._builder")
    logger.addFilter(take)
    try:
        yield keys
    finally:
        logger.removeFilter(take)


def create_with(create: Callable[..., nn.Module], tensors: Tensors) -> tuple[Any, Tensors, Tensors]:
    """The network; those of its tensors that `tensors` filled; and those with no place in it."""
    with _Copies() as copies, _unexpected_keys() as unexpected:
        # A copy, because timm takes the classifier out of it.
        network = create(pretrained=True, pretrained_cfg_overlay={"state_dict": dict(tensors)})
    own = network.state_dict(keep_vars=True)
    filled = {key: value.detach() for key, value in own.items() if value in copies.filled}
    return network, filled, dict.fromkeys(unexpected, torch.empty(0))
