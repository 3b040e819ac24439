"""Moving batches of uint8 crops to the device."""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import Any

import torch
from torch import Tensor

from raysegda.data.plan import Batch
from raysegda.models.copying import sent

# Where each crop came from. Only the host reads that.
ON_HOST = "_pick"


def as_tensor(array: Any, device: torch.device) -> Tensor:
    return array if isinstance(array, Tensor) else torch.tensor(array, device=device)


def overlapped(batches: Iterable[Batch], device: torch.device) -> Iterator[dict[str, Any]]:
    """On a GPU, each batch is copied from pinned memory while the one before is trained on."""
    if device.type != "cuda":
        yield from batches
        return
    side, main = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def start(batch: Batch) -> tuple[dict[str, Any], torch.cuda.Event]:
        moved: dict[str, Any] = dict(batch)
        with torch.cuda.stream(side):
            for key in [key for key in batch if not key.endswith(ON_HOST)]:
                moved[key] = sent(batch[key], device)
                moved[key].record_stream(main)
        return moved, side.record_event()

    for current, _ in pairwise(chain(map(start, batches), [None])):
        assert current is not None
        main.wait_event(current[1])
        yield current[0]
