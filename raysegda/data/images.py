"""Finding, decoding, resizing and colouring images and masks."""

import colorsys
import io
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from raysegda.data.sources import walk
from raysegda.errors import InputError

VOID = 255
MAX_PIXELS = 64_000_000
IMAGE_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".ppm", ".pgm", ".tif", ".tiff", ".webp"}
UNREADABLE_SUFFIXES = {".avif", ".dng", ".exr", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jxl"}

Box = tuple[int, int]  # width, height


def find_images(folder: Path) -> list[Path]:
    """Kinds that cannot be read are listed too, so that decoding refuses them by name."""
    return [p for p in walk(folder) if p.suffix.lower() in IMAGE_SUFFIXES | UNREADABLE_SUFFIXES]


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
def _opened(data: bytes, origin: object) -> Iterator[Image.Image]:
    """Only the header is read, so an image past the limit costs nothing."""
    too_large = f"{origin} is over the limit of {MAX_PIXELS:,} pixels. Cut it into tiles."
    try:
        image = Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "BMP", "PPM", "TIFF", "WEBP"))
        if image.width * image.height > MAX_PIXELS:
            raise InputError(too_large)
        yield image
    except Image.DecompressionBombError:
        raise InputError(too_large) from None
    except UnidentifiedImageError:
        raise InputError(
            f"{origin} is not a PNG, JPEG, BMP, PPM, TIFF or WebP image. Convert or remove it."
        ) from None
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{origin} is damaged ({error}). Replace or remove it.") from error


def stored_size(data: bytes, origin: object) -> Box:
    with _opened(data, origin) as image:
        return image.size


def open_upright(data: bytes, origin: object) -> Image.Image:
    with _opened(data, origin) as image:
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return image


def open_photo(data: bytes, origin: object) -> Image.Image:
    image = open_upright(data, origin)
    if image.mode.startswith(("I", "F")):
        raise InputError(f"{origin} has more than 8 bits per pixel value. Convert it to 8 bits.")
    return image


def decode_image(data: bytes, origin: object) -> np.ndarray:
    """Upright H×W×3 uint8 RGB."""
    return as_rgb(open_photo(data, origin))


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
