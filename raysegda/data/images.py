"""Finding, decoding, resizing and colouring images and masks."""

import colorsys
import io
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from raysegda.errors import InputError

VOID = 255
MAX_PIXELS = 64_000_000
IMAGE_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".ppm", ".pgm", ".tif", ".tiff", ".webp"}
UNREADABLE_SUFFIXES = {".avif", ".dng", ".exr", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jxl"}
LITTER_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN"}

Box = tuple[int, int]  # width, height


def find_images(folder: Path) -> list[Path]:
    """Every picture below `folder`, in name order, without hidden files and system litter."""
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [f for f in folders if not f.startswith(".") and f not in LITTER_FOLDERS]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    # Unreadable kinds are listed too, so that decoding refuses them by name.
    return sorted(p for p in found if p.suffix.lower() in IMAGE_SUFFIXES | UNREADABLE_SUFFIXES)


def name_clashes(named: Iterable[tuple[str, Path]]) -> list[str]:
    paths = defaultdict(list)
    for name, path in named:
        paths[name].append(str(path))
    return [
        f"{' and '.join(same)} share the name {name}. Rename or remove all but one."
        for name, same in paths.items()
        if len(same) > 1
    ]


def open_upright(data: bytes, origin: object) -> Image.Image:
    too_large = f"{origin} is over the limit of {MAX_PIXELS:,} pixels. Cut it into tiles."
    try:
        image = Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "BMP", "PPM", "TIFF", "WEBP"))
        if image.width * image.height > MAX_PIXELS:
            raise InputError(too_large)
        ImageOps.exif_transpose(image, in_place=True)
        image.load()
    except Image.DecompressionBombError:
        raise InputError(too_large) from None
    except UnidentifiedImageError:
        raise InputError(
            f"{origin} is not a PNG, JPEG, BMP, PPM, TIFF or WebP image. Convert or remove it."
        ) from None
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{origin} is damaged ({error}). Replace or remove it.") from error
    return image


def decode_image(data: bytes, origin: object) -> np.ndarray:
    """Upright H×W×3 uint8 RGB."""
    image = open_upright(data, origin)
    if image.mode.startswith(("I", "F")):
        raise InputError(f"{origin} has more than 8 bits per pixel value. Convert it to 8 bits.")
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Fix or remove it.") from error


def encode_png(pixels: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()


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
    size = fitted_size(mask.shape[1], mask.shape[0], box)
    # Plain INTER_NEAREST would shift the labels by up to a pixel against the image.
    return cv2.resize(mask, size, interpolation=cv2.INTER_NEAREST_EXACT)


# Steps of the golden ratio keep neighbouring classes far apart in hue. Void is black.
PALETTE = np.array(
    [colorsys.hsv_to_rgb((0.58 + 0.618 * k) % 1, 0.75 - 0.2 * (k % 3), 240 - 70 * (k % 2))
     for k in range(VOID)] + [(0, 0, 0)]
).astype(np.uint8)  # fmt: skip


def colourise(mask: np.ndarray) -> np.ndarray:
    return PALETTE[mask]
