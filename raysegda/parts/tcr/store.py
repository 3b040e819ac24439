"""A list of compressed masks that lives in the module's state."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from raysegda.data.images import open_upright


class MaskStore(nn.Module):
    """PNG files end to end. An empty entry costs eight bytes. Only the host reads them."""

    data: Tensor
    offsets: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("data", torch.zeros(0, dtype=torch.uint8))
        self.register_buffer("offsets", torch.zeros(1, dtype=torch.int64))

    def _apply(self, fn: object, recurse: bool = True) -> "MaskStore":
        """It stays where it is when its owner moves to a GPU."""
        return self

    def fill(self, files: Sequence[bytes]) -> None:
        self.data = torch.tensor(np.frombuffer(b"".join(files), np.uint8))
        self.offsets = torch.tensor([0, *map(len, files)]).cumsum(0)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> np.ndarray:
        start, stop = self.offsets[row : row + 2].tolist()
        return np.array(open_upright(self.data[start:stop].numpy().tobytes(), "TCR's store"))
