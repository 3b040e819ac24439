"""Reading windows of an image with GDAL."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from raysegda.data.bands import COLOURS
from raysegda.data.rasters.base import Raster, Window, bands_of, check_limits
from raysegda.data.sources import MAX_FILE_BYTES, SourceFile
from raysegda.errors import InputError

ALPHA_ROWS = 16
TIFF_STARTS = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
DRIVERS = {b"\x89P": "PNG", b"\xff\xd8": "JPEG", b"P5": "PNM", b"P6": "PNM"}


class GdalRaster(Raster):
    """`pages` are one open dataset, or one for each band."""

    def __init__(self, pages: list[Any], origin: object) -> None:
        self._pages, self._origin, file = pages, origin, pages[0]
        self.size, dtype = (file.width, file.height), file.dtypes[0]
        check_limits(self.size, file.count * len(pages), dtype, origin)
        if math.prod(file.block_shapes[0]) * file.count * np.dtype(dtype).itemsize > MAX_FILE_BYTES:
            raise InputError(f"{origin} is compressed in one piece. Save it as a tiled TIFF.")
        if file.driver == "JPEG" and file.tags().get("EXIF_Orientation", "1") not in ("0", "1"):
            raise turned(origin)
        kinds = [kind.name for kind in file.colorinterp]
        self._palette = None
        if kinds[0] == "palette" and dtype == "uint8":
            colours = file.colormap(1)
            self._palette = np.array([colours.get(k, [0] * 3)[:3] for k in range(256)], np.uint8)
        self.georeference = _georeference(file)
        self._indexes = list(file.indexes)
        if file.count > 1 and kinds[-1] == "alpha" and self._is_alpha():
            self._indexes.pop()
            self.dropped_alpha = True
        names = [text or "" for text in file.descriptions]
        names = names if all(names) else [kind if kind in COLOURS else "" for kind in kinds]
        self.bands = bands_of(len(self._indexes) * len(pages), dtype, names, file.nodata)

    def _is_alpha(self) -> bool:
        """Writers tag any fourth band as alpha. True alpha is mostly opaque or clear."""
        file = self._pages[0]
        if file.driver != "GTiff" or np.dtype(file.dtypes[0]).kind != "u":
            return file.driver != "GTiff"
        values = np.stack([self._stored(row)[..., -1] for row in self.some_rows(ALPHA_ROWS)])
        shown = values[values > 0]
        opaque = [255, 2**16 - 1] if values.itemsize > 1 else values.max()
        return not shown.size or float(np.isin(shown, opaque).mean()) > 0.5

    def some_rows(self, count: int) -> list[Window]:
        """Evenly spaced. Its overviews would not do, as their values are averages."""
        tops = np.unique((np.arange(count) + 0.5) * self.size[1] // count).astype(int).tolist()
        return [(slice(top, top + 1), self.whole[1]) for top in tops]

    def _stored(self, window: Window) -> np.ndarray:
        spans = tuple((span.start, span.stop) for span in window)
        shape = *(stop - start for start, stop in spans), len(self._pages), len(self._indexes)
        pixels = np.empty(shape, self._pages[0].dtypes[0])
        with reading(self._origin):
            for number, page in enumerate(self._pages):
                page.read(self._indexes, pixels[:, :, number].transpose(2, 0, 1), spans)
        return pixels.reshape(*shape[:2], -1)

    def _window(self, window: Window) -> np.ndarray:
        file = self._pages[0]
        pixels = self._stored(window)
        absent = np.False_ if self.bands.nodata is None else pixels == self.bands.nodata
        spans = tuple((span.start, span.stop) for span in window)
        with reading(self._origin):
            if self.dropped_alpha and self.georeference:
                absent = absent | (file.read([file.count], window=spans)[0] == 0)[..., None]
            elif [flag.name for flag in file.mask_flag_enums[0]] == ["per_dataset"]:
                absent = absent | (file.read_masks(1, window=spans) == 0)[..., None]
        if self._palette is not None:
            pixels = self._palette[pixels[..., 0]]
        elif pixels.shape[2] < self.bands.count:
            pixels = pixels.repeat(3, axis=2)
        if not absent.any():
            return pixels
        return np.ma.array(pixels, mask=np.broadcast_to(absent, pixels.shape).copy())

    def as_mask(self, *windows: Window) -> tuple[np.ndarray, list[int]]:
        """The stored values, as one channel or as RGB, and the palette if they index one."""
        if len(self._indexes) * len(self._pages) != 1 and not self.bands.plain:
            raise InputError(f"{self._origin} has {self.bands}. Save the mask with one band.")
        values = np.concatenate([self._stored(window) for window in windows])
        palette = [] if self._palette is None else self._palette.ravel().tolist()
        return values[..., 0] if values.shape[2] == 1 else values, palette


def turned(origin: object) -> InputError:
    """Unlike Pillow, GDAL gives the pixels as they are stored."""
    return InputError(f"{origin} is stored turned or mirrored. Save it upright.")


@contextmanager
def reading(origin: object, sidecars: bool = False) -> Iterator[Any]:
    """Without `sidecars`, no other file has a say in the pixels."""
    import rasterio

    # Not on import, after which MLflow restores the filters.
    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    listing = "TRUE" if sidecars else "EMPTY_DIR"
    try:
        with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN=listing, GDAL_ERROR_ON_LIBJPEG_WARNING=True):
            yield rasterio
    except (rasterio.errors.RasterioError, rasterio._err.CPLE_BaseError) as error:
        cause = error.__cause__ or error
        raise InputError(f"{origin} is damaged ({cause}). Replace or remove it.") from error


def _georeference(file: Any) -> dict[str, Any] | None:
    points, crs = file.gcps
    found = {"gcps": points, "crs": crs} if points else {}
    if not file.transform.is_identity:
        found = {"transform": file.transform, "crs": file.crs}
    return (found | ({"rpcs": file.rpcs} if file.rpcs else {})) or None


def georeference_beside(source: SourceFile | bytes) -> dict[str, Any] | None:
    """From a world file, or from the one in which GIS programs note it."""
    if isinstance(source, bytes) or source.member:
        return None
    path, suffix = source.path, source.path.suffix
    endings = f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld", f"{suffix}.aux.xml"
    if not any(path.with_name(path.stem + ending).exists() for ending in endings):
        return None
    with path.open("rb") as stream:
        driver = driver_of(stream.read(4))
    if driver is None:
        return None
    with reading(source, sidecars=True) as rasterio, rasterio.open(path, driver=driver) as file:
        return _georeference(file)


def driver_of(start: bytes) -> str | None:
    """Named, because GDAL would otherwise follow a file that points to others, or to a server."""
    return "GTiff" if start[:4] in TIFF_STARTS else DRIVERS.get(start[:2])
