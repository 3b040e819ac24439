"""Writing GeoTIFFs: the tiles of a large image, and masks that lie where their image does."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from raysegda.data.bands import Bands
from raysegda.data.images import Box
from raysegda.data.rasters import Window

Georeference = dict[str, Any] | None
# Everything goes into the one file.
ONE_FILE = {"GDAL_PAM_ENABLED": False, "GDAL_TIFF_INTERNAL_MASK": True}


def _moved(georeference: Georeference, top: int, left: int) -> dict[str, Any]:
    """For a window with this corner."""
    from rasterio import Affine
    from rasterio.control import GroundControlPoint
    from rasterio.rpc import RPC

    moved = dict(georeference or {})
    if (old := moved.get("transform")) is not None:
        x, y = old.a * left + old.b * top + old.c, old.d * left + old.e * top + old.f
        moved["transform"] = Affine(old.a, old.b, x, old.d, old.e, y)
    if points := moved.get("gcps"):
        moved["gcps"] = [
            GroundControlPoint(p.row - top, p.col - left, p.x, p.y, p.z) for p in points
        ]
    if rpcs := moved.get("rpcs"):
        corner = {"line_off": rpcs.line_off - top, "samp_off": rpcs.samp_off - left}
        moved["rpcs"] = RPC(**rpcs.to_dict() | corner)
    return moved


def encode_tile(
    pixels: np.ndarray, bands: Bands, georeference: Georeference, window: Window
) -> bytes:
    """Lossless, with the bands' names and what is no data."""
    import rasterio

    (height, width, count), values = pixels.shape, np.asarray(pixels)
    options = {
        **_moved(georeference, window[0].start, window[1].start),
        **{"width": width, "height": height, "count": count, "dtype": values.dtype},
        **{"compress": "zstd", "zstd_level": 1, "predictor": 3 if values.dtype.kind == "f" else 2},
        **{"blockysize": 64, "photometric": "rgb" if bands.plain else "minisblack"},
    }
    absent = np.ma.getmaskarray(pixels)
    with rasterio.Env(**ONE_FILE), rasterio.MemoryFile() as memory:
        with memory.open(driver="GTiff", nodata=bands.nodata, **options) as file:
            file.write(values.transpose(2, 0, 1))
            file.descriptions = bands.names
            if absent.any() and (absent & (values != bands.nodata)).any():
                file.write_mask(~absent.all(2))
        return memory.read()


class MapWriter:
    """A GeoTIFF that is written from the top down, and never held whole."""

    def __init__(self, file: Any) -> None:
        self._file, self._top = file, 0

    def append(self, rows: np.ndarray) -> None:
        spans = (self._top, self._top + len(rows)), (0, rows.shape[1])
        self._file.write(np.atleast_3d(rows).transpose(2, 0, 1), window=spans)
        self._top += len(rows)


@contextmanager
def writing_map(
    path: Path,
    size: Box,
    georeference: Georeference,
    values: np.ndarray,
    nodata: int | None = None,
    colours: np.ndarray | None = None,
) -> Iterator[MapWriter]:
    """`values` are the numbers or RGB colours that it may hold. A GIS shows them in `colours`."""
    import rasterio

    options = {
        **(georeference or {}),
        **{"width": size[0], "height": size[1], "count": values[0].size, "dtype": values.dtype},
        **{"tiled": True, "compress": "deflate", "zlevel": 3, "bigtiff": "if_safer"},
    }
    with rasterio.open(path, "w", "GTiff", nodata=nodata, **options) as file:
        if colours is not None and values.ndim == 1 and values.dtype == np.uint8:
            file.write_colormap(1, dict(zip(values.tolist(), colours.tolist(), strict=True)))
        yield MapWriter(file)
