"""Images of any depth and size. Pillow decodes ordinary photos, and GDAL the rest, by windows."""

import io
import math
import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from raysegda.config.types import MAX_BANDS
from raysegda.data.bands import COLOURS, Bands, missing
from raysegda.data.images import (
    HEADER_BYTES,
    MAX_PIXELS,
    Box,
    TooLarge,
    as_rgb,
    has_deep_colour,
    is_deep,
    open_single,
    open_upright,
    real_pages,
    stored_size,
)
from raysegda.data.sources import MAX_FILE_BYTES, SourceFile
from raysegda.errors import InputError

MAX_SIDE = 100_000
LARGE_MAP_PIXELS = 2048**2
# A larger file is read where it lies, a window at a time.
HELD_BYTES = 2**26
CHUNK_BYTES, GDAL_CACHE_BYTES = 2**27, 2**28
PREVIEW_ROWS, ALPHA_ROWS = 256, 16
TIFF_STARTS = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
DRIVERS = {b"\x89P": "PNG", b"\xff\xd8": "JPEG", b"P5": "PNM", b"P6": "PNM"}
# None, CCITT, LZW, JPEG, deflate and PackBits.
PILLOW_COMPRESSIONS = {1, 2, 3, 4, 5, 6, 7, 8, 32773, 32946}
PHOTOMETRIC, ORIENTATION, NODATA = 262, 274, 42113
GEO_TAGS = 33922, 34264, 34735, 50844  # tie points, a matrix, a CRS, and RPCs

Window = tuple[slice, slice]  # rows, columns
Source = SourceFile | bytes

warnings.filterwarnings("ignore", "Dataset has no geotransform|The given matrix is equal")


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
    file: "_File"
    _pixels: np.ndarray | None = None

    def __init__(self, pixels: np.ndarray, bands: Bands | None = None) -> None:
        self._pixels, self.size = pixels, (pixels.shape[1], pixels.shape[0])
        self.bands = bands or _bands(pixels.shape[2], pixels.dtype)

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


class _Photo(Raster):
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


class GdalRaster(Raster):
    """`pages` are one open dataset, or one for each band."""

    def __init__(self, pages: list[Any], origin: object) -> None:
        self._pages, self._origin, file = pages, origin, pages[0]
        self.size, dtype = (file.width, file.height), file.dtypes[0]
        _check(self.size, file.count * len(pages), dtype, origin)
        if math.prod(file.block_shapes[0]) * file.count * np.dtype(dtype).itemsize > MAX_FILE_BYTES:
            raise InputError(f"{origin} is compressed in one piece. Save it as a tiled TIFF.")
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
        self.bands = _bands(len(self._indexes) * len(pages), dtype, names, file.nodata)

    def _is_alpha(self) -> bool:
        """Writers tag any fourth band as alpha. True alpha is mostly opaque or clear."""
        file = self._pages[0]
        if file.driver != "GTiff" or np.dtype(file.dtypes[0]).kind != "u":
            return file.driver != "GTiff"
        values = np.stack([self._stored(row)[..., -1] for row in self.some_rows(ALPHA_ROWS)])
        shown = values[values > 0]
        opaque = [255, 2**16 - 1] if values.itemsize > 1 else values.max()
        return not shown.size or np.isin(shown, opaque).mean() > 0.5

    def some_rows(self, count: int) -> list[Window]:
        """Evenly spaced. Its overviews would not do, as their values are averages."""
        tops = np.unique((np.arange(count) + 0.5) * self.size[1] // count).astype(int).tolist()
        return [(slice(top, top + 1), self.whole[1]) for top in tops]

    def _stored(self, window: Window) -> np.ndarray:
        spans = tuple((span.start, span.stop) for span in window)
        shape = *(stop - start for start, stop in spans), len(self._pages), len(self._indexes)
        pixels = np.empty(shape, self._pages[0].dtypes[0])
        with _reading(self._origin):
            for number, page in enumerate(self._pages):
                page.read(self._indexes, pixels[:, :, number].transpose(2, 0, 1), spans)
        return pixels.reshape(*shape[:2], -1)

    def _window(self, window: Window) -> np.ndarray:
        file = self._pages[0]
        pixels = self._stored(window)
        absent = np.False_ if self.bands.nodata is None else pixels == self.bands.nodata
        spans = tuple((span.start, span.stop) for span in window)
        with _reading(self._origin):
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


PLAIN = Bands()


def _bands(count: int, dtype: Any, names: Sequence[str] = (), nodata: float | None = None) -> Bands:
    nodata = nodata if nodata is not None and math.isfinite(nodata) else None
    own = tuple(name.strip().lower() for name in names[:count])
    named = [name for name in own if name]
    own = own if len(own) == count and len(set(named)) == len(named) else ("",) * count
    if count in (1, 3) and np.dtype(dtype) == np.uint8:
        return Bands(names=own if count == 3 and all(own) else COLOURS, nodata=nodata)
    return Bands(count=count, dtype=np.dtype(dtype).name, names=own, nodata=nodata)


def _check(size: Box, count: int, dtype: str, origin: object) -> None:
    if max(size) > MAX_SIDE:
        raise InputError(f"{origin} is over the limit of {MAX_SIDE:,} pixels a side. Cut it up.")
    if count > MAX_BANDS:
        raise InputError(f"{origin} has {count} bands, and the limit is {MAX_BANDS}. Save fewer.")
    if "complex" in dtype:
        raise InputError(f"{origin} holds complex numbers. Save their amplitude, or its logarithm.")


@contextmanager
def _reading(origin: object, sidecars: bool = False) -> Iterator[Any]:
    """Without `sidecars`, no other file has a say in the pixels."""
    import rasterio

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


def _georeference_beside(source: Source) -> dict[str, Any] | None:
    """From a world file, or from the one in which GIS programs note it."""
    if isinstance(source, bytes) or source.member:
        return None
    path, suffix = source.path, source.path.suffix
    endings = f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld", f"{suffix}.aux.xml"
    if not any(path.with_name(path.stem + ending).exists() for ending in endings):
        return None
    with path.open("rb") as stream:
        driver = _driver(stream.read(4))
    if driver is None:
        return None
    with _reading(source, sidecars=True) as rasterio, rasterio.open(path, driver=driver) as file:
        return _georeference(file)


def _driver(start: bytes) -> str | None:
    """Named, because GDAL would otherwise follow a file that points to others, or to a server."""
    return "GTiff" if start[:4] in TIFF_STARTS else DRIVERS.get(start[:2])


class _File:
    """An image file, and which library reads it."""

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
        self.driver = _driver(self.start)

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
            with _reading(self.origin) as rasterio:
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


def _is_photo(pages: list[Any]) -> bool:
    """Whether Pillow reads all that a TIFF holds."""
    page = pages[0]
    colours = {2: 3, 5: 4, 6: 3, 8: 3}.get(page.photometric, 1)
    is_simple = (
        len(pages) == 1 and page.samplesperpixel == colours and page.dtype in (np.uint8, bool)
    )
    return is_simple and _suits_pillow(page) and not any(tag in page.tags for tag in GEO_TAGS)


def _suits_pillow(page: Any) -> bool:
    is_known = page.compression in PILLOW_COMPRESSIONS and PHOTOMETRIC in page.tags
    return is_known and page.imagewidth * page.imagelength <= MAX_PIXELS and NODATA not in page.tags


def _stacked(file: _File, tiff: Any, stack: ExitStack) -> Raster:
    """Pages that are the bands of one image, as ImageJ, OME and tifffile write them."""
    pages, series = real_pages(tiff), tiff.series[0]
    if len(tiff.series) == 1 and series.axes in ("CYX", "QYX"):
        if len(pages) <= MAX_BANDS or series.axes == "CYX":
            _check(series.shape[:0:-1], len(pages), series.dtype.name, file.origin)
            return stack.enter_context(file.by_gdal([page.index for page in pages]))
        # An H×W×bands array that was saved as it is has a page for each row.
        if series.shape[2] <= MAX_BANDS and series.nbytes <= MAX_FILE_BYTES:
            _check(series.shape[1::-1], series.shape[2], series.dtype.name, file.origin)
            try:
                return Raster(series.asarray())
            except Exception as error:  # Each codec has its own.
                raise InputError(f"Cannot read {file.origin}: {error}. Save it again.") from error
    raise InputError(f"{file.origin} has {len(pages)} pages or frames. Save each as its own file.")


@contextmanager
def open_raster(source: Source, origin: object = None) -> Iterator[Raster]:
    """A large image costs only its header until a window of it is read."""
    file = _File(source, origin or source)
    with ExitStack() as stack:
        raster = _opened(file, stack)
        raster.file = file
        raster.georeference = raster.georeference or _georeference_beside(source)
        yield raster


def _opened(file: _File, stack: ExitStack) -> Raster:
    with file.tiff() as tiff:
        if tiff is None:
            image = file.photo()
            return _Photo(image) if image else stack.enter_context(file.by_gdal())
        page, *others = real_pages(tiff)
        if others:
            return _stacked(file, tiff, stack)
        if _is_photo([page]):
            return _Photo(open_single(file.data, file.origin))
        if page.tags.valueof(ORIENTATION, 1) != 1:
            raise InputError(f"{file.origin} is stored turned or mirrored. Save it upright.")
    return stack.enter_context(file.by_gdal())


def header_of(source: Source, origin: object) -> Header:
    """Without decoding the pixels of a photo."""
    file = _File(source, origin, held=False)
    with file.tiff() as tiff:
        is_photo = _is_photo(real_pages(tiff)) if tiff else not is_deep(file.start) and file.fits()
    if is_photo:
        return Header(georeference=_georeference_beside(source))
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


@contextmanager
def open_mask(source: SourceFile) -> Iterator[GdalRaster | bytes]:
    """The file's content if Pillow reads it, which knows more kinds of palette and compression."""
    file = _File(source, source)
    with file.tiff() as tiff:
        if tiff is None:
            by_pillow = not file.driver or file.fits()
        else:
            page, *others = real_pages(tiff)
            is_usual = page.sampleformat == 1 and np.max(page.bitspersample) <= 16
            by_pillow = bool(others) or (is_usual and _suits_pillow(page))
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
