"""What the served model is sent, and what it answers."""

import base64
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from raysegda.data.bands import empty_pixels
from raysegda.data.images import VOID, encode_png
from raysegda.data.intake import Intake
from raysegda.data.rasters import read_image
from raysegda.errors import InputError
from raysegda.models.interface import Model

DATA_URI = re.compile(r"data:[\w/+.-]*;base64,")


def answers(model: Model, images: Sequence[Any], confidence: bool) -> Any:
    """Files are answered with files, and arrays with arrays."""

    def maps(image: np.ndarray) -> dict[str, np.ndarray]:
        found = model.segment_with_confidence(image) if confidence else [model.segment(image)]
        if (empty := empty_pixels(image, model.intake.nodata)) is not None:
            found = [
                np.where(empty, fill, own) for own, fill in zip(found, (VOID, 0), strict=False)
            ]
        return dict(zip(("mask", "confidence"), found, strict=False))

    are_files = {isinstance(image, str | bytes) for image in images}
    if len(are_files) != 1:
        raise InputError("Give a list of one or more images: all in base64, or all as arrays.")
    if are_files.pop():
        decoded = (_decoded(file, model.intake, number) for number, file in enumerate(images, 1))
        return [{key: _encoded(found) for key, found in maps(image).items()} for image in decoded]
    each = [maps(_as_pixels(image, model.intake)) for image in images]
    if confidence:
        return each
    if len({own["mask"].shape for own in each}) > 1:
        raise InputError("Arrays must be of one size. Images in base64 may differ.")
    return np.stack([own["mask"] for own in each])


def _decoded(file: str | bytes, intake: Intake, number: int) -> np.ndarray:
    origin = f"Image {number} of the request"
    if isinstance(file, str):
        text = file[prefix.end() :] if (prefix := DATA_URI.match(file)) else file
        try:
            # The `base64` command breaks its lines.
            file = base64.b64decode("".join(text.split()), validate=True)
        except ValueError:
            raise InputError(
                f"{origin} is not base64. Give the content of a JPEG or PNG file, not its name."
            ) from None
    image = read_image(bytes(file), origin)
    try:
        intake.check(image)
    except InputError:
        found = f"{image.shape[2]} bands of {image.dtype}"
        raise InputError(f"{origin} has {found}, and the model takes {intake}.") from None
    return image


def _encoded(values: np.ndarray) -> str:
    return base64.b64encode(encode_png(values)).decode()


def _as_pixels(image: Any, intake: Intake) -> np.ndarray:
    """JSON has no uint8, so its numbers are taken only if they are evidently pixel values."""
    pixels, kind = np.asarray(image), np.dtype(intake.dtype)
    try:
        pixels = np.array(pixels.tolist()) if pixels.dtype == object else pixels
    except ValueError:
        raise InputError("An image has rows or pixels of different lengths.") from None
    limits = None if kind.kind == "f" else np.iinfo(kind)
    if pixels.ndim != 3 or pixels.shape[2] != intake.count or not pixels.size:
        problem = f"has the shape {pixels.shape}"
    elif pixels.dtype.kind not in "uif":
        problem = "does not hold numbers"
    elif limits is None or pixels.dtype == kind:
        return pixels.astype(kind, copy=False)
    elif pixels.dtype.kind == "f" and pixels.min() >= 0 and pixels.max() <= 1:
        problem = "holds floats from 0 to 1" + ". Multiply them by 255, and round" * intake.plain
    elif (pixels != np.clip(pixels.round(), limits.min, limits.max)).any():
        problem = f"holds other numbers, from {pixels.min():g} to {pixels.max():g}"
    else:
        return pixels.astype(kind)
    whole = f": whole numbers from {limits.min} to {limits.max}" if limits else ""
    shape = f"N×H×W×{intake.count}" + " RGB" * intake.plain
    raise InputError(f"Give {shape} images as {kind}{whole}. An image {problem}.")
