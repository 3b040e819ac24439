"""From a sample to the rows of a shard: one for an image, or one for each tile of a large one."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product, repeat
from typing import Any

import numpy as np

from raysegda.data import images
from raysegda.data.bands import Bands, empty_pixels
from raysegda.data.geotiff import encode_tile
from raysegda.data.images import VOID, Box, encode_png, open_single
from raysegda.data.masks import brightness, value_counts
from raysegda.data.prefetch import ahead
from raysegda.data.rasters import Raster, Window, open_raster
from raysegda.data.rasters.base import LARGE_MAP_PIXELS
from raysegda.data.rasters.masks import as_picture, open_mask, preview
from raysegda.data.samples import Label, Sample, wrong_size
from raysegda.data.sources import SourceFile
from raysegda.errors import InputError

TILE = 512
TILES_AHEAD = 2

BLANK = "Kept these images, although they are blank"
EMPTY = "Left out these images, which hold no data"
EMPTY_TILES = "Left out the tiles that hold no data, in"
CUT = "Cut into tiles, which are trained on at their own resolution"
ALPHA = "Took the last band as transparency, and not as data, in"

Labels = Iterator[tuple[np.ndarray | None, str | None]]  # a mask and a remark for each window


@dataclass(frozen=True)
class Row:
    cells: dict[str, Any]
    digest: str  # of its content


class Rows:
    """Once it has been iterated, its attributes tell what it found."""

    bands: Bands
    to_scale: bool

    def __init__(self, sample: Sample, class_count: int) -> None:
        self.sample, self.class_count = sample, class_count
        self.remarks: dict[str, None] = {}

    def __iter__(self) -> Iterator[Row]:
        sample = self.sample
        with open_raster(sample.image) as raster:
            side = _tile_side(raster, sample)
            self.bands, self.to_scale = raster.bands, raster.to_scale or bool(side)
            if sample.nodata is not None:
                self.bands = self.bands.model_copy(update={"nodata": sample.nodata})
            self._remark(raster.dropped_alpha and ALPHA)
            self._remark(bool(side) and CUT)
            columns, rows = (_even_spans(length, side or length) for length in raster.size)
            windows = list(product(rows, columns))
            labels = _labels(sample, raster.size, windows)
            found = (
                self._tiles(raster, rows, columns, labels) if side else self._whole(raster, labels)
            )
            yield from filter(None, found)

    def _remark(self, text: str | bool | None) -> None:
        if isinstance(text, str):
            self.remarks[text] = None

    def _whole(self, raster: Raster, labels: Labels) -> Iterator[Row | None]:
        """The image stays the file it was, which is lossless and no larger."""
        mask, remark = next(labels)
        self._remark(remark)
        if self.sample.label and mask is None:
            return
        is_whole = raster.is_photo and self.sample.nodata is None
        empty = None if is_whole else empty_pixels(raster.read(), self.sample.nodata)
        if empty is not None and empty.all():
            self._remark(EMPTY)
            return
        self._remark(raster.is_blank() and BLANK)
        data = raster.file.data
        yield self._row(self.sample.name, raster.size, data, data, mask, empty)

    def _tiles(
        self, raster: Raster, rows: list[slice], columns: list[slice], labels: Labels
    ) -> Iterator[Row | None]:
        def tile(
            item: tuple[Window, np.ndarray, tuple[np.ndarray | None, str | None]],
        ) -> Row | None:
            window, pixels, (mask, remark) = item
            empty = empty_pixels(pixels, self.sample.nodata)
            if empty is not None and empty.all():
                self._remark(EMPTY_TILES)
                return None
            self._remark(remark)
            name = f"{self.sample.name}_y{window[0].start}_x{window[1].start}"
            data = encode_tile(pixels, raster.bands, raster.georeference, window)
            return self._row(name, pixels.shape[1::-1], data, np.asarray(pixels).data, mask, empty)

        items = zip(product(rows, columns), raster.windows(rows, columns), labels, strict=False)
        return ahead(tile, items, TILES_AHEAD)

    def _row(
        self,
        name: str,
        size: Sequence[int],
        data: bytes,
        content: bytes | memoryview,
        mask: np.ndarray | None,
        empty: np.ndarray | None,
    ) -> Row:
        cells = {"name": name, "width": size[0], "height": size[1], "image": data}
        digest = hashlib.sha256(content)
        if self.sample.nodata is not None:
            digest.update(repr(self.sample.nodata).encode())
        if mask is not None:
            mask = mask if empty is None else np.where(empty, np.uint8(VOID), mask)
            cells["label"] = encode_png(mask)
            cells["class_pixels"] = value_counts(mask)[: self.class_count].tolist()
            digest.update(mask.tobytes())
        return Row(cells, digest.hexdigest())


def _tile_side(raster: Raster, sample: Sample) -> int:
    """0 if the image is kept whole."""
    pixels = math.prod(raster.size)
    if sample.tile is None:
        is_large = pixels > (LARGE_MAP_PIXELS if raster.to_scale else images.MAX_PIXELS)
        return TILE * is_large
    if not sample.tile and pixels > images.MAX_PIXELS:
        raise InputError(
            f"{sample.image} is over the limit of {images.MAX_PIXELS:,} pixels for an image that "
            "is kept whole. Leave out --tile 0."
        )
    return sample.tile * (max(raster.size) > sample.tile)


def _even_spans(length: int, side: int) -> list[slice]:
    """As few as are no longer than `side`, and of one length, so that none is a sliver."""
    count = -(-length // side)
    return [slice(a, b) for a, b in pairwise(length * k // count for k in range(count + 1))]


def _labels(sample: Sample, size: Box, windows: list[Window]) -> Labels:
    label = sample.label
    if label is None:
        yield from repeat((None, None))
        return
    if isinstance(label, Label):
        masks = label.windows(size, windows)
    elif math.prod(size) > images.MAX_PIXELS:
        raise InputError(
            f"{sample.image} is over the limit of {images.MAX_PIXELS:,} pixels for labels that are "
            "outlines. Export its labels as a mask."
        )
    else:
        drawn = label.read(size, sample.image)[0]
        masks = ((drawn[window], None) for window in windows)
    insides = _inside(sample.valid, size, windows) if sample.valid else repeat(None)
    for (mask, remark), inside in zip(masks, insides, strict=False):
        is_cut = mask is not None and inside is not None
        yield (np.where(inside, mask, np.uint8(VOID)) if is_cut else mask), remark  # type: ignore[arg-type]


def _inside(valid: SourceFile, size: Box, windows: list[Window]) -> Iterator[np.ndarray]:
    """The bright pixels of a mask of 0 and 1, or of black and white."""
    with open_mask(valid) as file:
        if isinstance(file, bytes):
            greys = brightness(open_single(file, valid))
            found, top, parts = greys.shape[::-1], greys.max(), (greys[w] for w in windows)
        else:
            found, top = file.size, brightness(preview(valid)[0]).max()
            parts = (brightness(as_picture(*file.as_mask(window))) for window in windows)
        if found != size:
            raise wrong_size(valid, found, size)
        yield from (part > top / 2 for part in parts)
