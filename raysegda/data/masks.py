"""From a mask file, in whatever encoding, to class indices."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cv2
import numpy as np
from PIL import Image

from raysegda.data.images import VOID, open_upright
from raysegda.errors import InputError

MAX_VALUE = 2**16 - 1
PNG_BIT_DEPTH = 24  # the byte of the file that holds it


def colour_value(red: Any, green: Any, blue: Any) -> Any:
    return red << 16 | green << 8 | blue


@dataclass(frozen=True)
class Encoding:
    """What the values in a dataset's masks mean."""

    classes: dict[int, int]  # the class index, or VOID, of every value that may occur
    remedy: str  # for any other value
    by_colour: bool = False
    red_channel: bool = False  # SYNTHIA keeps the class there, and the instance in green

    def decode(self, data: bytes, origin: object) -> np.ndarray:
        """H×W uint8 class indices."""
        values = self._values(data, origin)
        if values.dtype == np.uint8:
            present = np.flatnonzero(value_counts(values))
        else:
            # Masks hold long runs, and the ends of the runs show every value.
            flat = values.ravel()
            present = np.unique(flat[np.append(flat[1:] != flat[:-1], True)])
        if stray := [value for value in present.tolist() if value not in self.classes]:
            shown = ", ".join(f"#{v:06x}" if self.by_colour else str(v) for v in stray[:10])
            kind = "colour" if self.by_colour else "value"
            more = f" and {len(stray) - 10} more" if len(stray) > 10 else ""
            raise InputError(f"{origin} holds the {kind} {shown}{more}, of no class. {self.remedy}")
        if self.red_channel and not present.any():
            raise InputError(f"{origin} is all zeros, as after a save in 8 bits. {self.remedy}")
        if values.dtype == np.uint8:
            return cv2.LUT(values, self._table[:256])
        return self._table[values.astype(np.int32, copy=False)]

    @cached_property
    def _table(self) -> np.ndarray:
        table = np.zeros(max(*self.classes, 255) + 1, np.uint8)
        table[list(self.classes)] = list(self.classes.values())
        return table

    def _values(self, data: bytes, origin: object) -> np.ndarray:
        image = open_upright(data, origin)
        if image.format in ("JPEG", "MPO") or data[8:16] == b"WEBPVP8 ":
            raise InputError(
                f"{origin} is a {image.format}, which blurs class values. Export the mask as PNG."
            )
        # Pillow keeps only the high byte of 16-bit colour, which reads as class 0 everywhere.
        if image.format == "PNG" and image.mode != "I;16" and data[PNG_BIT_DEPTH] == 16:
            if not self.red_channel:
                raise InputError(f"{origin} is a 16-bit colour PNG. Save it with one channel.")
            return _red_of_16_bits(data, origin)
        if image.mode.endswith("A") and np.asarray(image)[..., -1].min() < 255:
            raise InputError(f"{origin} has transparent pixels, of no clear class. Flatten it.")
        if self.by_colour:
            return colour_value(*np.moveaxis(np.asarray(image.convert("RGB"), np.int32), 2, 0))
        if image.mode == "1":
            return np.asarray(image) * np.uint8(1 if 1 in self.classes else 255)
        if image.mode == "P" and self._palette_holds_the_values(image):
            return np.asarray(image.convert("RGB"))[..., 0]
        values = np.asarray(image)
        if values.ndim == 2:
            return values
        colour = values[..., :-1] if image.mode.endswith("A") else values
        if not self.red_channel and (colour != colour[..., :1]).any():
            raise InputError(
                f"{origin} is a colour mask. Save the class numbers in one channel, or use "
                "`prepare folder` with colours in the classes file, as in `road = (128, 64, 128)`."
            )
        return values[..., 0]

    def _palette_holds_the_values(self, image: Image.Image) -> bool:
        """PNG optimisers turn a grey mask into a palette of its greys, in any order."""
        palette = np.resize(image.getpalette() or [0], (256, 3))[np.flatnonzero(image.histogram())]
        greys = set(palette[:, 0].tolist())
        return (
            bool((palette == palette[:, :1]).all())
            and greys <= self.classes.keys()
            # Black and white alone are also how class 0 and class 1 are commonly shown.
            and any(grey and self.classes[grey] != VOID for grey in greys)
        )


def _red_of_16_bits(data: bytes, origin: object) -> np.ndarray:
    channels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if channels is None:
        raise InputError(f"{origin} is damaged. Unpack or download it again.")
    return channels[..., 2]


def value_counts(mask: np.ndarray, size: int = 256) -> np.ndarray:
    """How often each value occurs. Masks hold long runs, which are quicker to count than pixels."""
    flat = mask.ravel()
    ends = np.flatnonzero(np.append(flat[1:] != flat[:-1], True))
    return np.bincount(flat[ends], np.diff(ends, prepend=-1), size).astype(np.int64)
