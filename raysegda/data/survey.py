"""What a plan needs to know of a dataset: its images' size, and how thin its classes are."""

import math
from functools import lru_cache

import numpy as np

from raysegda.data.dataset import Dataset
from raysegda.data.images import VOID, Box
from raysegda.data.masks import value_counts
from raysegda.data.sampling import covering_rows

MASKS_READ = 24
# In fewer pixels a class is a stray mark or a sliver at the border, unless that is all it ever has.
MIN_PIXELS = 16


def typical_size(dataset: Dataset) -> Box:
    """Of the image with the median area, as the medians of two sides may belong to no image."""
    widths, heights = (dataset.index[side].to_numpy().astype(int) for side in ("width", "height"))
    row = np.argsort(widths * heights, kind="stable")[len(widths) // 2]
    return int(widths[row]), int(heights[row])


def thicknesses(mask: np.ndarray) -> np.ndarray:
    """By class: twice its area over its outline, which is a line's width. NaN if it is absent."""
    outline = np.zeros(VOID + 1)
    for first, second in ((mask[1:], mask[:-1]), (mask[:, 1:], mask[:, :-1])):
        differs = first != second
        outline += np.bincount(np.append(first[differs], second[differs]), minlength=VOID + 1)
    area = value_counts(mask)
    # A class that fills the mask has no outline.
    return np.where(area > 0, 2 * area / outline.clip(min=2), np.nan)[:VOID]


def thinnest_class(dataset: Dataset) -> tuple[str, float]:
    """Its name, and its median thickness as a share of the square root of its image's area."""
    return _thinnest_class(dataset.location, dataset.manifest.fingerprint)


@lru_cache(maxsize=8)  # A sweep's trials ask the same.
def _thinnest_class(location: str, fingerprint: str) -> tuple[str, float]:
    dataset = Dataset(location, fingerprint=fingerprint)
    pixels = dataset.class_pixels_per_image()
    rows = covering_rows(pixels, min(MASKS_READ, len(pixels)))
    masks = map(dataset.label, rows.tolist())
    found = np.array([thicknesses(mask) / math.sqrt(mask.size) for mask in masks])
    medians = {}
    for index, name in enumerate(dataset.manifest.classes):
        own = pixels[rows, index]
        if own.any():
            medians[name] = float(np.median(found[own >= min(MIN_PIXELS, own.max()), index]))
    return min(medians.items(), key=lambda item: item[1])
