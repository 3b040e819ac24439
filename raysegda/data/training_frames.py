"""The part of a dataset that a run trains on."""

from collections.abc import Callable

import numpy as np

from raysegda.data.arrays import cached_array
from raysegda.data.dataset import Dataset
from raysegda.data.frames import Frames
from raysegda.data.images import Box
from raysegda.data.sampling import spread

SCORED, MIN_SCORED, SCORED_PIXELS = 32, 4, 2**24


class TrainingFrames(Frames):
    """The frames that a run trains on, numbered from 0."""

    def __init__(self, dataset: Dataset, box: Box | None, rows: np.ndarray, mapped: bool) -> None:
        """`mapped` keeps them unpacked: a frozen encoder's step is quicker than unpacking."""
        super().__init__(dataset, box)
        self.rows, self._mapped = rows.tolist(), mapped

    def __len__(self) -> int:
        return len(self.rows)

    def scored_rows(self) -> list[int]:
        """A sample for scoring whole frames. Fewer of the large ones that thin classes need."""
        affordable = SCORED_PIXELS // self.image(0)[..., 0].size if self._mapped else SCORED
        return spread(min(max(affordable, MIN_SCORED), SCORED), len(self)).tolist()

    def image(self, row: int) -> np.ndarray:
        return super().image(self.rows[row])

    def label(self, row: int) -> np.ndarray:
        return super().label(self.rows[row])

    def _cached(self, name: str, make: Callable[[], np.ndarray]) -> np.ndarray:
        if self._mapped:
            return cached_array(f"{self._folder}/{name}.npy", make)
        return super()._cached(name, make)
