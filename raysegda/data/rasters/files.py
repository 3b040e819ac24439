"""An image file, and which library can read it."""

import io
import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from raysegda.data.images import (
    HEADER_BYTES,
    MAX_PIXELS,
    TooLarge,
    has_deep_colour,
    is_deep,
    open_single,
    real_pages,
    stored_size,
)
from raysegda.data.rasters.gdal import GdalRaster, driver_of, reading
from raysegda.data.sources import SourceFile
from raysegda.errors import InputError

# A larger file is read where it lies, a window at a time.
HELD_BYTES = 2**26
GDAL_CACHE_BYTES = 2**28
# None, CCITT, LZW, JPEG, deflate and PackBits.
PILLOW_COMPRESSIONS = {1, 2, 3, 4, 5, 6, 7, 8, 32773, 32946}
PHOTOMETRIC, NODATA = 262, 42113
GEO_TAGS = 33922, 34264, 34735, 50844  # tie points, a matrix, a CRS, and RPCs

Source = SourceFile | bytes


class ImageFile:
    def __init__(self, source: Source, origin: object, held: bool = True) -> None:
        """Unless it is `held` in memory, only what is asked for is read."""
        self.source, self.origin, self.path = source, origin, None
        if isinstance(source, SourceFile) and not source.member:
            self.path = None if held and source.size <= HELD_BYTES else source.path.absolute()
        try:
            with self._stream() as stream:
                self.start = stream.read(HEADER_BYTES)
        except OSError as error:
            raise InputError(f"Cannot read {origin}: {error.strerror}. Fix it.") from error
        self.driver = driver_of(self.start)

    @property
    def data(self) -> bytes:
        if isinstance(self.source, SourceFile):
            self.source = self.source.read()
        return self.source

    def _stream(self) -> Any:
        return self.path.open("rb") if self.path else io.BytesIO(self.data)

    @contextmanager
    def tiff(self) -> Iterator[Any]:
        """None if it is no TIFF that has a whole header."""
        with ExitStack() as stack:
            tiff = None
            if self.driver == "GTiff":
                import tifffile

                with suppress(ValueError, IndexError, struct.error):
                    tiff = stack.enter_context(
                        tifffile.TiffFile(stack.enter_context(self._stream()))
                    )
            yield tiff if tiff and real_pages(tiff) else None

    def fits(self) -> bool:
        """Whether it has few enough pixels for Pillow."""
        with self._stream() as stream, suppress(TooLarge):
            return bool(stored_size(stream if self.path else self.data, self.origin))
        return False

    def photo(self) -> Image.Image | None:
        """None if it has more than 8 bits a value, or too many pixels."""
        if self.driver and (is_deep(self.start) or (self.path and not self.fits())):
            return None
        try:
            image = open_single(self.data, self.origin)
        except TooLarge:
            if self.driver:
                return None
            raise
        if image.mode.startswith(("I", "F")) or has_deep_colour(image, self.data):
            raise InputError(f"{self.origin} has over 8 bits a value. Save it as TIFF or PNG.")
        return image

    @contextmanager
    def by_gdal(self, pages: Sequence[int] = ()) -> Iterator[GdalRaster]:
        with ExitStack() as stack:
            with reading(self.origin) as rasterio:
                name: str | Path = (
                    self.path or stack.enter_context(rasterio.MemoryFile(self.data)).name
                )
                names = [f"GTIFF_DIR:{page + 1}:{name}" for page in pages] or [str(name)]
                opened = [
                    stack.enter_context(closing(rasterio.open(n, driver=self.driver)))
                    for n in names
                ]
                raster = GdalRaster(opened, self.origin)
            if math.prod(raster.size) > MAX_PIXELS or self.path:
                # Its own limit is a share of the machine's memory.
                rasterio.env.set_gdal_config("GDAL_CACHEMAX", GDAL_CACHE_BYTES)
            yield raster


def is_photo_tiff(pages: list[Any]) -> bool:
    """Whether Pillow reads all that a TIFF holds."""
    page = pages[0]
    colours = {2: 3, 5: 4, 6: 3, 8: 3}.get(page.photometric, 1)
    is_simple = (
        len(pages) == 1 and page.samplesperpixel == colours and page.dtype in (np.uint8, bool)
    )
    return is_simple and suits_pillow(page) and not any(tag in page.tags for tag in GEO_TAGS)


def suits_pillow(page: Any) -> bool:
    is_known = page.compression in PILLOW_COMPRESSIONS and PHOTOMETRIC in page.tags
    return is_known and page.imagewidth * page.imagelength <= MAX_PIXELS and NODATA not in page.tags
