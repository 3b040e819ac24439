"""What a plan needs to know of a dataset: its images' size, and how thin its classes are."""

import math
from functools import lru_cache
from typing import NamedTuple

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


class Thinnest(NamedTuple):
    """Medians over the images that show it. A side is the square root of an image's area."""

    share: float  # its thickness over the side
    side: float


def thinnest_class(dataset: Dataset) -> Thinnest:
    return _thinnest_class(dataset.location, dataset.manifest.fingerprint)


@lru_cache(maxsize=8)  # A sweep's trials ask the same.
def _thinnest_class(location: str, fingerprint: str) -> Thinnest:
    dataset = Dataset(location, fingerprint=fingerprint)
    pixels = dataset.class_pixels_per_image()
    rows = covering_rows(pixels, min(MASKS_READ, len(pixels)))
    read = [(thicknesses(m), math.sqrt(m.size)) for m in map(dataset.label, rows.tolist())]
    found, sides = map(np.array, zip(*read, strict=True))
    medians = []
    for index in np.flatnonzero(pixels[rows].any(0)):
        own = pixels[rows, index]
        shown = own >= min(MIN_PIXELS, own.max())
        shares = found[shown, index] / sides[shown]
        medians.append(Thinnest(float(np.median(shares)), float(np.median(sides[shown]))))
    return min(medians)
