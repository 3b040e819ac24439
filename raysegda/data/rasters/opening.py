"""Opening an image."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from raysegda.config.types import MAX_BANDS
from raysegda.data.images import MAX_PIXELS, TooLarge, is_deep, open_single, real_pages
from raysegda.data.rasters.base import Header, Photo, Raster, check_limits
from raysegda.data.rasters.files import ImageFile, Source, is_photo_tiff
from raysegda.data.rasters.gdal import georeference_beside, turned
from raysegda.data.sources import MAX_FILE_BYTES
from raysegda.errors import InputError

ORIENTATION = 274


def _stacked(file: ImageFile, tiff: Any, stack: ExitStack) -> Raster:
    """Pages that are the bands of one image, as ImageJ, OME and tifffile write them."""
    pages, series = real_pages(tiff), tiff.series[0]
    if len(tiff.series) == 1 and series.axes in ("CYX", "QYX"):
        if len(pages) <= MAX_BANDS or series.axes == "CYX":
            check_limits(series.shape[:0:-1], len(pages), series.dtype.name, file.origin)
            return stack.enter_context(file.by_gdal([page.index for page in pages]))
        # An H×W×bands array that was saved as it is has a page for each row.
        if series.shape[2] <= MAX_BANDS and series.nbytes <= MAX_FILE_BYTES:
            check_limits(series.shape[1::-1], series.shape[2], series.dtype.name, file.origin)
            try:
                return Raster(series.asarray())
            except Exception as error:  # Each codec has its own.
                raise InputError(f"Cannot read {file.origin}: {error}. Save it again.") from error
    raise InputError(f"{file.origin} has {len(pages)} pages or frames. Save each as its own file.")


@contextmanager
def open_raster(source: Source, origin: object = None) -> Iterator[Raster]:
    """A large image costs only its header until a window of it is read."""
    file = ImageFile(source, origin or source)
    with ExitStack() as stack:
        raster = _opened(file, stack)
        raster.file = file
        raster.georeference = raster.georeference or georeference_beside(source)
        yield raster


def _opened(file: ImageFile, stack: ExitStack) -> Raster:
    with file.tiff() as tiff:
        if tiff is None:
            image = file.photo()
            return Photo(image) if image else stack.enter_context(file.by_gdal())
        page, *others = real_pages(tiff)
        if others:
            return _stacked(file, tiff, stack)
        if is_photo_tiff([page]):
            return Photo(open_single(file.data, file.origin))
        if page.tags.valueof(ORIENTATION, 1) != 1:
            raise turned(file.origin)
    return stack.enter_context(file.by_gdal())


def header_of(source: Source, origin: object) -> Header:
    """Without decoding the pixels of a photo."""
    file = ImageFile(source, origin, held=False)
    with file.tiff() as tiff:
        is_photo = (
            is_photo_tiff(real_pages(tiff)) if tiff else not is_deep(file.start) and file.fits()
        )
    if is_photo:
        return Header(georeference=georeference_beside(source))
    with open_raster(source, origin) as raster:
        return Header(raster.size, raster.bands, raster.georeference)


def read_image(source: Source, origin: object = None) -> np.ndarray:
    """Upright H×W×bands in the file's own type, and masked where the file has no data."""
    return load_raster(source, origin).read()


def load_raster(source: Source, origin: object = None) -> Raster:
    with open_raster(source, origin) as raster:
        if math.prod(raster.size) > MAX_PIXELS:
            raise TooLarge(
                f"{origin or source} is over the limit of {MAX_PIXELS:,} pixels for an image in "
                "memory. `raysegda predict` takes it in windows."
            )
        return Raster(raster.read(), raster.bands)
