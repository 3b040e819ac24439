"""The part of a dataset that a run trains on."""

import numpy as np

from raysegda.data.dataset import Dataset
from raysegda.data.frames import Frames
from raysegda.data.images import Box
from raysegda.data.intake import Intake
from raysegda.data.sampling import spread

SCORED, MIN_SCORED, SCORED_PIXELS = 32, 4, 2**24


class TrainingFrames(Frames):
    """The frames that a run trains on, numbered from 0."""

    def __init__(
        self,
        dataset: Dataset,
        box: Box | None,
        rows: np.ndarray,
        mapped: bool,
        intake: Intake | None = None,
    ) -> None:
        """`mapped` is for a frozen encoder, whose step is quicker than unpacking a frame."""
        super().__init__(dataset, box, intake, mapped)
        self.rows = rows.tolist()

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
