"""Which images a run trains on, and which source image and class each crop should show."""

import numpy as np
from cachetools import LRUCache, cached
from cachetools.keys import hashkey

from raysegda.config.schema import RareClassSettings
from raysegda.data.dataset import Dataset


def spread(count: int, among: int) -> np.ndarray:
    """Up to `count` evenly spaced indices."""
    return np.unique(np.linspace(0, among - 1, min(count, among)).astype(int))


def covering_rows(class_pixels_per_image: np.ndarray, count: int) -> np.ndarray:
    """Half evenly spaced, and the rest, one by one, where the scarcest classes gain the most."""
    # Diminishing returns, so that one close-up does not count as many examples.
    examples = np.sqrt(class_pixels_per_image)
    chosen = np.zeros(len(examples), bool)
    chosen[spread(count // 2, len(examples))] = True
    held = examples[chosen].sum(0) + 1
    for _ in range(count - chosen.sum()):
        row = np.where(chosen, -1, np.log1p(examples / held).sum(1)).argmax()
        chosen[row] = True
        held += examples[row]
    return np.flatnonzero(chosen)


# Every worker, phase and trial asks, and a dataset may be large.
@cached(
    LRUCache(8),
    lambda dataset, *rest, **named: hashkey(dataset.manifest.fingerprint, *rest, **named),
)
def training_rows(dataset: Dataset, count: int | None, by_class: bool) -> np.ndarray:
    """`by_class` reads the labels' counts, so it is never for the target."""
    if count is None or count >= len(dataset):
        return np.arange(len(dataset))
    if by_class:
        return covering_rows(dataset.class_pixels_per_image(), count)
    return spread(count, len(dataset))


class RareClassSampler:
    """DAFormer's: the rarer a class, the more often it is drawn."""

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


class EvenClassSampler:
    """nnU-Net's oversampling: every class that occurs is drawn equally often."""

    def __init__(self, class_pixels_per_image: np.ndarray) -> None:
        self.classes = np.flatnonzero(class_pixels_per_image.any(0))
        self.chances = np.sqrt(class_pixels_per_image.T)

    def draw(self, rng: np.random.Generator) -> tuple[int, int]:
        wanted = int(rng.choice(self.classes))
        chances = self.chances[wanted]
        return int(rng.choice(len(chances), p=chances / chances.sum())), wanted
