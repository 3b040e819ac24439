"""The images that `export --int8` is calibrated on, and those that it is then tried on."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from raysegda.data.intake import Intake
from raysegda.data.rasters import Raster, open_raster
from raysegda.data.sampling import spread
from raysegda.errors import InputError
from raysegda.inference.pictures import Picture

MAX_IMAGES = 32
HELD_OUT_EVERY = 3

Image = Callable[[], np.ndarray]


def chosen(pictures: Sequence[Picture], intake: Intake) -> tuple[list[Image], list[Image]]:
    """Both spread over all the pictures. Each is read once now, to find a bad one early."""
    images: list[Image] = [
        partial(_read, pictures[row], intake) for row in spread(MAX_IMAGES, len(pictures))
    ]
    for read in images:
        read()
    others = images[1::HELD_OUT_EVERY]
    return [image for image in images if image not in others], others


def _read(picture: Picture, intake: Intake) -> np.ndarray:
    if picture.file and picture.is_streamed:
        with open_raster(picture.file) as raster:
            image = _middle(raster, intake)
    else:
        image = _middle(picture.load(), intake)
    try:
        intake.check(image)
    except InputError:
        raise InputError(
            f"--int8: {picture.origin} has {image.shape[2]} bands of {image.dtype}, and the model "
            f"takes {intake}. Give images like those that the file will be used on."
        ) from None
    return image


def _middle(raster: Raster, intake: Intake) -> np.ndarray:
    """Of an image that is segmented in tiles, one."""
    if not (tile := intake.tile_for(raster.size)):
        return raster.read()
    columns, rows = (
        slice(max(length - side, 0) // 2, min((length + side) // 2, length))
        for length, side in zip(raster.size, tile, strict=True)
    )
    return raster.read((rows, columns))
