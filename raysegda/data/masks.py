"""From a mask file, in whatever encoding, to class indices."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cv2
import numpy as np
from PIL import Image

from raysegda.data.images import VOID, has_deep_colour, is_lossy, open_single
from raysegda.errors import InputError

MAX_VALUE = 2**16 - 1
WHITE, MIDDLE_GREY = 255, 128
# Class values this far apart are shades of grey, between which editors and resizing leave others.
LEVEL_GAP = 32
SPECK_SHARE, SPECK_DISTANCE = 0.02, 0.4  # of the mask's pixels, and of the gap between classes
PALETTE_ERROR = 4  # Old GIF writers turn black into (4, 2, 4).
SPECKS = "Gave a few pixels of no class to the class of the nearest grey, in"
WINDOW = np.ones((5, 5), np.uint8)

MaskValue = int | tuple[int, int, int] | None


def colour_value(red: Any, green: Any, blue: Any) -> Any:
    return red << 16 | green << 8 | blue


@dataclass(frozen=True)
class Encoding:
    """What the values in a dataset's masks mean."""

    classes: dict[int, int]  # the class index, or VOID, of every value that may occur
    remedy: str  # for any other value
    by_colour: bool = False
    red_channel: bool = False  # SYNTHIA keeps the class there, and the instance in green
    numbered: "Encoding | None" = None  # for one-channel masks, if classes also have numbers
    threshold: int | None = None

    def mask_values(self, count: int) -> list[MaskValue]:
        """The first value or colour of each class."""
        first: dict[int, MaskValue] = {
            index: (value >> 16, value >> 8 & 255, value & 255) if self.by_colour else value
            for value, index in reversed(self.classes.items())
        }
        return [first.get(index) for index in range(count)]

    @cached_property
    def levels(self) -> list[int]:
        """The classes' values, in ascending order."""
        return sorted(value for value, index in self.classes.items() if index != VOID)

    def decode(self, data: bytes, origin: object) -> tuple[np.ndarray, str | None]:
        """H×W uint8 class indices, and a remark if values had to be rounded."""
        return self.of_picture(open_single(data, origin), data, origin)

    def of_picture(
        self, image: Image.Image, data: bytes, origin: object
    ) -> tuple[np.ndarray, str | None]:
        """`data` is its file, if Pillow decoded that."""
        if self.numbered and image.mode in ("L", "I", "I;16"):
            return self.numbered.of_picture(image, data, origin)
        if has_deep_colour(image, data) and not self.red_channel:
            raise InputError(
                f"{origin} is a 16-bit colour {image.format}. Save it with one channel."
            )
        if image.mode.endswith("A") and np.asarray(image)[..., -1].min() < 255:
            raise InputError(f"{origin} has transparent pixels, of no clear class. Flatten it.")
        is_binary = self.levels == [0, WHITE] and not self.by_colour
        if self.threshold:
            return self._thresholded(brightness(image), self.threshold)
        if is_lossy(image, data):
            greys = greys_of(image)
            if is_binary and greys is not None and _is_black_and_white(greys):
                return self._thresholded(greys, MIDDLE_GREY)
            kind = "JPEG-compressed TIFF" if image.format == "TIFF" else image.format
            raise InputError(
                f"{origin} is a {kind}, which blurs class values. Export the mask as PNG or, "
                "with two classes, give --threshold."
            )
        values = self._values(image, data, origin)
        present = distinct_values(values)
        if self.red_channel and present == [0]:
            raise InputError(f"{origin} is all zeros, as after a save in 8 bits. {self.remedy}")
        if not (stray := [value for value in present if value not in self.classes]):
            return self._indices(values), None
        if values.dtype == np.uint8:
            if is_binary and _is_anti_aliased(values, stray):
                return self._thresholded(values, MIDDLE_GREY)
            cleaned = self._rounded(values, SPECK_DISTANCE * self._gap)
            is_clean = self.classes.keys() >= set(distinct_values(cleaned))
            if is_clean and (cleaned != values).mean() <= SPECK_SHARE:
                return self._indices(cleaned), SPECKS
        shown = ", ".join(f"#{v:06x}" if self.by_colour else str(v) for v in stray[:10])
        kind = "colour" if self.by_colour else "value"
        more = f" and {len(stray) - 10} more" if len(stray) > 10 else ""
        raise InputError(f"{origin} holds the {kind} {shown}{more}, of no class. {self.remedy}")

    def _indices(self, values: np.ndarray) -> np.ndarray:
        if values.dtype == np.uint8:
            return cv2.LUT(values, self._table[:256])
        return self._table[values.astype(np.int32, copy=False)]

    @cached_property
    def _table(self) -> np.ndarray:
        table = np.zeros(max(*self.classes, 255) + 1, np.uint8)
        table[list(self.classes)] = list(self.classes.values())
        return table

    def _thresholded(self, greys: np.ndarray, level: int) -> tuple[np.ndarray, str]:
        dark, bright = (np.uint8(self.classes[self.levels[end]]) for end in (0, -1))
        remark = f"Thresholded these masks, with greys from {level} up as the brighter class"
        return np.where(greys >= level, bright, dark), remark

    @cached_property
    def _gap(self) -> int:
        return int(np.diff(self.levels).min(initial=WHITE))

    def _rounded(self, greys: np.ndarray, distance: float) -> np.ndarray:
        """Greys within `distance` of a class's become that one, if the classes are far apart."""
        if self._gap < LEVEL_GAP:
            return greys
        table = np.arange(256, dtype=np.uint8)
        for grey in set(range(256)) - self.classes.keys():
            near = (level for level in self.levels if abs(level - grey) <= distance)
            table[grey] = next((level for level in near if level <= WHITE), grey)
        return table[greys]

    def _values(self, image: Image.Image, data: bytes, origin: object) -> np.ndarray:
        if has_deep_colour(image, data):
            return _red_of_16_bits(data, origin)
        if self.by_colour:
            return colours_of(image)
        if image.mode == "1":
            return np.asarray(image) * np.uint8(1 if 1 in self.classes else WHITE)
        if image.mode == "P" and self._palette_holds_the_values(image, origin):
            return self._rounded(np.asarray(image.convert("L")), PALETTE_ERROR)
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

    def _palette_holds_the_values(self, image: Image.Image, origin: object) -> bool:
        """GIF writers and PNG optimisers turn a grey mask into a palette of its greys."""
        palette = np.resize(image.getpalette() or [0], (256, 3))
        indices = np.flatnonzero(image.histogram()).tolist()
        greys = palette[indices, 0].tolist()
        known = self.classes.keys()
        if np.ptp(palette[indices], axis=1).max() > PALETTE_ERROR or greys == indices:
            return False
        if not known >= set(indices):
            return known >= set(greys) or self._gap >= LEVEL_GAP
        if not known >= set(greys):
            return False
        # Either reading gives classes. Nobody shows classes in shades of black.
        if 0 < max(set(greys) - {WHITE}, default=0) < LEVEL_GAP:
            return True
        if np.ptp(palette, axis=1).any() or not known >= set(palette[:, 0].tolist()):
            return False
        if self.classes.get(WHITE) != VOID or not set(greys) <= {0, WHITE}:
            return True
        if self.levels == [0, 1] and palette[0, 0] == 0:
            return False
        if greys == [0]:
            return True
        raise InputError(
            f"{origin} is black and white, so that its classes could be its greys {greys} or its "
            f"palette indices {indices}. Save it as greyscale, or give the classes colours, as in "
            "`road = #ffffff`."
        )


def colours_of(image: Image.Image) -> np.ndarray:
    return colour_value(*np.moveaxis(np.asarray(image.convert("RGB"), np.int32), 2, 0))


def brightness(image: Image.Image) -> np.ndarray:
    """Of the brightest channel, so that red on black counts as white on black does."""
    if image.mode.startswith(("L", "I", "F")) and len(image.getbands()) == 1:
        return np.asarray(image)
    return np.maximum.reduce(cv2.split(np.asarray(image.convert("RGB"))))


def greys_of(image: Image.Image) -> np.ndarray | None:
    """None if the image has more colour than JPEG adds to grey."""
    greys = brightness(image)
    return greys if image.mode[0] in "IF" or (greys - image.convert("L")).max() < 32 else None


def _is_black_and_white(greys: np.ndarray) -> bool:
    """With greys only on slopes between the two: a grey plain would be a third class."""
    low, high = cv2.erode(greys, WINDOW), cv2.dilate(greys, WINDOW)
    plains = (low >= 48) & (high < 208) & (high - low <= 16)
    return not plains.any() and not 0 < greys.max() < 64


def _is_anti_aliased(values: np.ndarray, stray: list[int]) -> bool:
    edges = cv2.morphologyEx(values, cv2.MORPH_GRADIENT, WINDOW) == WHITE
    is_blur = len(stray) > 2 or edges[np.isin(values, stray)].all()
    return max(stray) >= 64 and bool(is_blur) and _is_black_and_white(values)


def _red_of_16_bits(data: bytes, origin: object) -> np.ndarray:
    channels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if channels is None:
        raise InputError(f"{origin} is damaged. Unpack or download it again.")
    return channels[..., 2]


def distinct_values(values: np.ndarray) -> list[int]:
    """Masks hold long runs, and the ends of the runs show every value."""
    if values.dtype == np.uint8:
        return np.flatnonzero(value_counts(values)).tolist()
    flat = values.ravel()
    return np.unique(flat[np.append(flat[1:] != flat[:-1], True)]).tolist()


def value_counts(mask: np.ndarray, size: int = 256) -> np.ndarray:
    """How often each value occurs. Masks hold long runs, which are quicker to count than pixels."""
    flat = mask.ravel()
    ends = np.flatnonzero(np.append(flat[1:] != flat[:-1], True))
    return np.bincount(flat[ends], np.diff(ends, prepend=-1), size).astype(np.int64)
