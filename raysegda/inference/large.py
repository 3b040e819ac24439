"""Segmenting an image that is never held whole."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from raysegda.data.bands import SAMPLED_PIXELS, empty_pixels, sample
from raysegda.data.blending import spans, strips
from raysegda.data.images import VOID
from raysegda.data.intake import DEFAULT_WINDOW
from raysegda.data.rasters import Raster
from raysegda.models.interface import Model

OVERLAY_SIDE = 4096
PROBES, PROBE_SIDE = 8, 128  # along each axis


@dataclass(frozen=True)
class Strip:
    mask: np.ndarray  # void where there is no data
    confidence: np.ndarray
    small: tuple[np.ndarray, np.ndarray] | None  # its part of a reduced picture and mask


def segment_strips(model: Model, raster: Raster, pictured: bool) -> Iterator[Strip]:
    """From the top down."""
    intake, (width, height) = model.intake, raster.size
    window = intake.tile_for(raster.size) or intake.image_size or DEFAULT_WINDOW
    rows, columns = spans(height, window[1]), spans(width, window[0])
    step = math.ceil(max(raster.size) / OVERLAY_SIDE)
    # Of the windows of the row in hand, for the parts that they finish.
    empties: list[np.ndarray] = []
    pictures: list[np.ndarray] = []

    def pieces() -> Iterator[np.ndarray]:
        windows = raster.windows([row.seen for row in rows], [column.seen for column in columns])
        for (row, column), pixels in zip(product(rows, columns), windows, strict=True):
            found = empty_pixels(pixels, intake.nodata)
            empty = np.zeros(pixels.shape[:2], bool) if found is None else found
            empties.append(empty[row.finished, column.finished])
            if pictured:
                own = pixels[row.finished, column.finished]
                small = own[-row.start % step :: step, -column.start % step :: step]
                pictures.extend([intake.picture(small)] if small.size else [])
            is_blank = found is not None and found.all()
            shape = len(model.classes), *pixels.shape[:2]
            yield np.zeros(shape, np.float32) if is_blank else model.probabilities(pixels)

    for row, (mask, confidence) in zip(rows, strips(pieces(), rows, columns), strict=True):
        empty = np.concatenate(empties, 1)
        mask[empty], confidence[empty] = VOID, 0
        small = mask[-row.start % step :: step, ::step].copy()
        yield Strip(mask, confidence, (np.concatenate(pictures, 1), small) if pictures else None)
        empties.clear()
        pictures.clear()


def probe(raster: Raster, nodata: float | None) -> np.ndarray:
    """As `sample`, from small windows all over it."""

    def spread(length: int) -> list[slice]:
        side = min(PROBE_SIDE, length)
        return [
            slice(s, s + side) for s in np.linspace(0, length - side, PROBES).astype(int).tolist()
        ]

    windows = product(spread(raster.size[1]), spread(raster.size[0]))
    return np.concatenate(
        [sample(raster.read(w), nodata)[: SAMPLED_PIXELS // PROBES] for w in windows]
    )
