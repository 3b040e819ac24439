"""Finding, decoding, resizing and colouring images and masks."""

import colorsys
import io
import re
import struct
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import cv2
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from raysegda.data.sources import walk
from raysegda.errors import InputError

VOID = 255
MAX_PIXELS = 64_000_000  # of an image that is decoded whole
MIN_TILE, MAX_TILE = 32, 8000
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
SUFFIXES = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
SUFFIXES |= {".pbm", ".pgm", ".ppm"}
UNREADABLE_SUFFIXES = {".avif", ".dcm", ".dng", ".exr", ".heic", ".heif", ".jp2", ".jxl"}
PNG_BIT_DEPTH = 24  # the byte of the file that holds it
HEADER_BYTES = 1000

Box = tuple[int, int]  # width, height

warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS is the lower limit.


class TooLarge(InputError):
    """An image has too many pixels to be decoded whole."""


def is_picture(path: Path) -> bool:
    """Kinds that cannot be read count too, so that decoding refuses them by name."""
    return path.suffix.lower() in SUFFIXES or path.suffix.lower() in UNREADABLE_SUFFIXES


def find_images(folder: Path) -> list[Path]:
    return [path for path in walk(folder) if is_picture(path)]


def name_clashes(named: Iterable[tuple[str, object]]) -> list[str]:
    paths = defaultdict(list)
    for name, path in named:
        paths[name].append(str(path))
    return [
        f"{' and '.join(same)} share the name {name}. Rename or remove all but one."
        for name, same in paths.items()
        if len(same) > 1
    ]


@contextmanager
def _opened(data: bytes | IO[bytes], origin: object) -> Iterator[Image.Image]:
    """Only the header is read, so an image past the limit costs nothing."""
    too_large = f"{origin} is over the limit of {MAX_PIXELS:,} pixels. Save it as TIFF or PNG."
    stream = io.BytesIO(data) if isinstance(data, bytes) else data
    try:
        image = Image.open(stream, formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise TooLarge(too_large)
        yield image
    except Image.DecompressionBombError:
        raise TooLarge(too_large) from None
    except UnidentifiedImageError:
        stream.seek(0)
        raise InputError(f"{origin} {_why_unreadable(stream.read())}") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{origin} is damaged ({error}). Replace or remove it.") from error


def real_pages(tiff: Any) -> list[Any]:
    """Without the previews and overviews that cameras and map tools add. Empty if it is damaged."""
    with suppress(ValueError, IndexError, struct.error):
        pages = (page.aspage() for page in tiff.pages)
        return [page for page in pages if not (page.is_reduced or page.is_mask)]
    return []


def _tiff_pages(data: bytes) -> list[Any]:
    """Empty if it is no TIFF."""
    if data[:2] not in (b"II", b"MM"):
        return []
    import tifffile

    with (
        suppress(ValueError, IndexError, struct.error),
        tifffile.TiffFile(io.BytesIO(data)) as tiff,
    ):
        return real_pages(tiff)
    return []


def _why_unreadable(data: bytes) -> str:
    for page in _tiff_pages(data)[:1]:
        return (
            f"is a TIFF with {page.samplesperpixel} bands of {page.dtype}, which is no mask. "
            "Save the mask with one band, or as 8-bit RGB."
        )
    if data.startswith(b"version https://git-lfs"):
        return "is only a Git LFS pointer. Run `git lfs pull`."
    if not data or data.startswith((b"\x89PNG", b"\xff\xd8", b"II*", b"MM\0*")):
        return f"is damaged (it has {len(data):,} bytes and no whole header). Replace or remove it."
    return "is not a PNG, JPEG, BMP, GIF, PPM, TIFF or WebP image. Convert or remove it."


def is_lossy(image: Image.Image, data: bytes) -> bool:
    if image.format == "WEBP":
        return b"VP8L" not in data
    return image.format in ("JPEG", "MPO") or "jpeg" in str(image.info.get("compression"))


def has_deep_colour(image: Image.Image, data: bytes) -> bool:
    """Pillow keeps only the high byte of such values, which is often nearly nothing."""
    if image.mode.startswith(("I", "F")):
        return False
    return is_deep(data) or any(np.max(page.bitspersample) > 8 for page in _tiff_pages(data))


def is_deep(start: bytes) -> bool:
    """Whether a file that starts so is a PNG or a PPM of 16 bits."""
    if start[:2] in (b"P2", b"P3", b"P5", b"P6"):
        limit = re.sub(rb"#.*", b"", start[:HEADER_BYTES]).split()[3:4]
        return bool(limit) and limit[0].isdigit() and int(limit[0]) > 255
    return start.startswith(b"\x89PNG") and start[PNG_BIT_DEPTH : PNG_BIT_DEPTH + 1] == b"\x10"


def stored_size(data: bytes | IO[bytes], origin: object) -> Box:
    with _opened(data, origin) as image:
        return image.size


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    return image


def open_upright(data: bytes, origin: object) -> Image.Image:
    with _opened(data, origin) as image:
        return _upright(image)


def open_single(data: bytes, origin: object) -> Image.Image:
    """Refuses a file of which only a part would be read."""
    pages = _tiff_pages(data)
    with _opened(data, origin) as image:
        # A camera's JPEG may hold previews too.
        count = len(pages) or (1 if image.format == "MPO" else getattr(image, "n_frames", 1))
        if count > 1:
            raise InputError(f"{origin} has {count} pages or frames. Save each as its own file.")
        for page in pages:
            if 0 in page.extrasamples or page.samplesperpixel > len(image.getbands()):
                raise InputError(f"{origin} {_why_unreadable(data)}")
        return _upright(image)


def as_rgb(image: Image.Image) -> np.ndarray:
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def encode_png(mask: np.ndarray) -> bytes:
    """One channel of 8 or 16 bits. Differences to the row above suit masks, and are quick."""
    options = [cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_FILTER_UP]
    return cv2.imencode(".png", mask, options)[1].tobytes()


def fitted_size(width: int, height: int, box: Box | None) -> Box:
    """The largest size of the same shape inside `box`, turned to match the image."""
    if box is None:
        return width, height
    scale = min(max(box) / max(width, height), min(box) / min(width, height))
    return max(1, int(width * scale + 0.5)), max(1, int(height * scale + 0.5))


def fit_image(image: np.ndarray, box: Box | None) -> np.ndarray:
    """Bilinear without antialiasing, as in the reference recipes."""
    size = fitted_size(image.shape[1], image.shape[0], box)
    return cv2.resize(image, size, interpolation=cv2.INTER_LINEAR)


def fit_mask(mask: np.ndarray, box: Box | None) -> np.ndarray:
    return resize_mask(mask, fitted_size(mask.shape[1], mask.shape[0], box))


def resize_mask(mask: np.ndarray, size: Box) -> np.ndarray:
    # Plain INTER_NEAREST would shift the labels by up to a pixel against the image.
    return cv2.resize(mask, size, interpolation=cv2.INTER_NEAREST_EXACT)


# Steps of the golden ratio keep neighbouring classes far apart in hue. Void is black.
PALETTE = np.array(
    [colorsys.hsv_to_rgb((0.58 + 0.618 * k) % 1, 0.75 - 0.2 * (k % 3), 240 - 70 * (k % 2))
     for k in range(VOID)] + [(0, 0, 0)]
).astype(np.uint8)  # fmt: skip


def colourise(mask: np.ndarray) -> np.ndarray:
    return PALETTE.take(mask, axis=0)
