"""Opening a mask, which may be as large as its image."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image

from raysegda.data.bands import missing
from raysegda.data.images import MAX_PIXELS, open_upright, real_pages
from raysegda.data.rasters.files import ImageFile, suits_pillow
from raysegda.data.rasters.gdal import GdalRaster
from raysegda.data.sources import SourceFile

PREVIEW_ROWS = 256


@contextmanager
def open_mask(source: SourceFile) -> Iterator[GdalRaster | bytes]:
    """The file's content if Pillow reads it, which knows more kinds of palette and compression."""
    file = ImageFile(source, source)
    with file.tiff() as tiff:
        if tiff is None:
            by_pillow = not file.driver or file.fits()
        else:
            page, *others = real_pages(tiff)
            is_usual = page.sampleformat == 1 and np.max(page.bitspersample) <= 16
            by_pillow = bool(others) or (is_usual and suits_pillow(page))
    if by_pillow:
        yield file.data
        return
    with file.by_gdal() as raster:
        yield raster


def as_picture(values: np.ndarray, palette: list[int]) -> Image.Image:
    """A mask's values, in a type that Pillow has."""
    if values.dtype not in (np.uint8, np.uint16):
        with np.errstate(invalid="ignore"):
            whole = (values.astype(kind) for kind in (np.uint8, np.uint16, np.int32))
            values = next((v for v in whole if (v == values).all()), values.astype(np.float32))
    image = Image.fromarray(values)
    if palette:
        image.putpalette(palette)
    return image


def preview(source: SourceFile) -> tuple[Image.Image, bytes]:
    """What may be a mask, or some rows of a large one, and the file's content if it is small."""
    with open_mask(source) as mask:
        if isinstance(mask, bytes):
            return open_upright(mask, source), mask
        is_large = math.prod(mask.size) > MAX_PIXELS
        values, palette = mask.as_mask(*mask.some_rows(PREVIEW_ROWS) if is_large else [mask.whole])
        return as_picture(np.where(missing(values), 0, values), palette), b""
