"""Rare class sampling (DAFormer): which source image, and which class its crop should show."""

import numpy as np

from raysegda.config.schema import RareClassSettings


class RareClassSampler:
    def __init__(self, class_pixels_per_image: np.ndarray, settings: RareClassSettings) -> None:
        self.image_count = len(class_pixels_per_image)
        self.uniform_share = settings.uniform_share
        self.rows = [np.flatnonzero(c > settings.min_pixels) for c in class_pixels_per_image.T]
        frequency = class_pixels_per_image.sum(0) / class_pixels_per_image.sum()
        occurs = np.array([len(rows) > 0 for rows in self.rows])
        scores = np.where(occurs, (1 - frequency) / settings.temperature, -np.inf)
        weights = np.exp(scores - scores.max())
        self.probabilities = weights / weights.sum()

    def draw(self, rng: np.random.Generator) -> tuple[int, int | None]:
        # Without some uniform draws, an image that holds no rare class would never be seen.
        if rng.random() < self.uniform_share:
            return int(rng.integers(self.image_count)), None
        wanted = int(rng.choice(len(self.rows), p=self.probabilities))
        return int(rng.choice(self.rows[wanted])), wanted
