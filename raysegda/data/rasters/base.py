"""What every image offers, whichever library reads it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from raysegda.config.types import MAX_BANDS
from raysegda.data.bands import COLOURS, Bands
from raysegda.data.images import MAX_PIXELS, Box, as_rgb
from raysegda.errors import InputError

if TYPE_CHECKING:
    from raysegda.data.rasters.files import ImageFile

MAX_SIDE = 100_000
LARGE_MAP_PIXELS = 2048**2
CHUNK_BYTES = 2**27
PLAIN = Bands()

Window = tuple[slice, slice]  # rows, columns


@dataclass
class Header:
    size: Box = 0, 0
    bands: Bands = field(default_factory=Bands)
    georeference: dict[str, Any] | None = None  # as rasterio.open takes it

    @property
    def to_scale(self) -> bool:
        """Whether it is evidently a map or a scan, and no photo."""
        return bool(self.georeference) or self.bands.count > 3

    @property
    def is_large(self) -> bool:
        """Whether it should never be in memory at once."""
        is_deep_map = self.to_scale and not self.bands.plain
        return math.prod(self.size) > (LARGE_MAP_PIXELS if is_deep_map else MAX_PIXELS)


class Raster(Header):
    """An image that is held in memory. Its pixels are H×W×bands, masked where they are no data."""

    dropped_alpha = is_photo = False  # A photo has data everywhere.
    file: "ImageFile"
    _pixels: np.ndarray | None = None

    def __init__(self, pixels: np.ndarray, bands: Bands | None = None) -> None:
        self._pixels, self.size = pixels, (pixels.shape[1], pixels.shape[0])
        self.bands = bands or bands_of(pixels.shape[2], pixels.dtype)

    @property
    def whole(self) -> Window:
        return slice(0, self.size[1]), slice(0, self.size[0])

    def is_blank(self) -> bool:
        pixels = np.asarray(self.read())
        return bool((pixels[0] == pixels[0, 0]).all() and (pixels == pixels[0]).all())

    def read(self, window: Window | None = None) -> np.ndarray:
        if window is not None:
            return self._window(window)
        if self._pixels is None:
            self._pixels = self._window(self.whole)
        return self._pixels

    def _window(self, window: Window) -> np.ndarray:
        return self.read()[window]

    def windows(self, rows: Sequence[slice], columns: Sequence[slice]) -> Iterator[np.ndarray]:
        """Row by row. Neighbours are read together, as a file's strips span its whole width."""
        depth = self.bands.count * np.dtype(self.bands.dtype).itemsize
        area = max(r.stop - r.start for r in rows) * max(c.stop - c.start for c in columns)
        at_once = max(CHUNK_BYTES // (area * depth), 1)
        for row in rows:
            for first in range(0, len(columns), at_once):
                group = columns[first : first + at_once]
                left = group[0].start
                chunk = self.read((row, slice(left, group[-1].stop)))
                yield from (chunk[:, span.start - left : span.stop - left].copy() for span in group)
                del chunk


class Photo(Raster):
    is_photo = True

    def __init__(self, image: Image.Image) -> None:
        self.image, self.size, self.bands = image, image.size, PLAIN
        self.dropped_alpha = image.mode.endswith("A") and any(
            image.getchannel("A").histogram()[:255]
        )

    def is_blank(self) -> bool:
        return bool(self.image.getcolors(1))

    def _window(self, window: Window) -> np.ndarray:
        if self._pixels is None:
            self._pixels = as_rgb(self.image)
        return self._pixels[window]


def bands_of(
    count: int, dtype: Any, names: Sequence[str] = (), nodata: float | None = None
) -> Bands:
    nodata = nodata if nodata is not None and math.isfinite(nodata) else None
    own = tuple(name.strip().lower() for name in names[:count])
    named = [name for name in own if name]
    own = own if len(own) == count and len(set(named)) == len(named) else ("",) * count
    if count in (1, 3) and np.dtype(dtype) == np.uint8:
        return Bands(names=own if count == 3 and all(own) else COLOURS, nodata=nodata)
    return Bands(count=count, dtype=np.dtype(dtype).name, names=own, nodata=nodata)


def check_limits(size: Box, count: int, dtype: str, origin: object) -> None:
    if max(size) > MAX_SIDE:
        raise InputError(f"{origin} is over the limit of {MAX_SIDE:,} pixels a side. Cut it up.")
    if count > MAX_BANDS:
        raise InputError(f"{origin} has {count} bands, and the limit is {MAX_BANDS}. Save fewer.")
    if "complex" in dtype:
        raise InputError(f"{origin} holds complex numbers. Save their amplitude, or its logarithm.")
