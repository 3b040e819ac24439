"""What `predict` and `evaluate` need of a model, be it trained or exported. Needs no torch."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from raysegda.data.intake import Intake


class Model(Protocol):
    classes: list[str]
    unscored: Sequence[str]  # classes that its mIoU leaves out
    trained_on: dict[str, str]  # as in StoredModel
    intake: Intake
    at_once: int  # how many threads should segment an image each

    def segment(self, image: np.ndarray) -> np.ndarray:
        """An H×W×C image to H×W uint8 class indices."""

    def segment_with_confidence(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`segment`'s mask, and the probability of each pixel's class as uint8 of 0 to 255."""

    def probabilities(self, image: np.ndarray) -> np.ndarray:
        """K×H×W float32, for one window of a large image."""
