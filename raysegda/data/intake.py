"""How a model takes its images: which bands, in what range, and at what scale."""

import math
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel, ConfigDict, model_validator

from raysegda.config.types import MAX_BANDS
from raysegda.data.bands import COLOURS, Bands, described, family, missing
from raysegda.data.images import MAX_PIXELS, Box, fitted_size
from raysegda.errors import InputError

# An image up to this much larger than those of training is still segmented at once.
SIZE_TOLERANCE = 1.25
DEFAULT_WINDOW, MIN_WINDOW = (1024, 1024), 32


def channels(order: Sequence[int]) -> tuple[int, ...]:
    """The band in each of a network's channels. Fewer than three are repeated to fill RGB."""
    return tuple(order[k % len(order)] for k in range(max(len(order), 3)))


class Intake(BaseModel):
    """It is stored with a model. The default is for 8-bit RGB photos."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    count: int = 3  # of the bands in an image
    dtype: str = "uint8"
    nodata: float | None = None
    # For each channel: its band, counted from 1, its name, and the values that become 0 and 1.
    order: tuple[int, ...] = (1, 2, 3)
    names: tuple[str, ...] = COLOURS
    low: tuple[float, ...] | None = None
    high: tuple[float, ...] | None = None
    image_size: Box | None = None  # of a typical image that it was trained for
    # As in a map, a larger image shows more ground, and not the same ground in more detail.
    to_scale: bool = False

    @model_validator(mode="after")
    def _is_whole(self) -> "Intake":
        lists = [self.names, *([self.low or (), self.high or ()] if self.low or self.high else [])]
        assert all(len(values) == len(self.order) for values in lists)
        assert 1 <= min(self.order) <= max(self.order) <= self.count <= MAX_BANDS
        assert np.dtype(self.dtype).kind in "uif"
        return self

    @classmethod
    def of(cls, bands: Bands, order: Sequence[int] | None = None) -> "Intake":
        order = channels(order or bands.colours_first())
        if max(order) > bands.count:
            raise InputError(f"There is no band {max(order)} in {bands}.")
        lists = {"names": bands.names, "low": bands.low, "high": bands.high}
        own = {key: row and tuple(row[band - 1] for band in order) for key, row in lists.items()}
        facts = bands.model_dump(include={"count", "dtype", "nodata"})
        return cls.model_validate(facts | own | {"order": order})

    def __str__(self) -> str:
        return described(self.count, self.dtype)

    @property
    def plain(self) -> bool:
        return (self.count, self.dtype) == (3, "uint8")

    def matching(self, bands: Bands) -> tuple[int, ...] | None:
        """For each channel, the band of other images that holds the same. None if unclear."""
        if all(name and name in bands.names for name in self.names):
            return tuple(bands.names.index(name) + 1 for name in self.names)
        if bands.count == self.count:
            return self.order
        if len(self.order) == 3 and (self.plain or bands.plain) and 1 in (self.count, bands.count):
            return channels(bands.colours_first())
        return None

    def check(self, image: object) -> None:
        found = type(image).__name__
        if isinstance(image, np.ndarray):
            fits = image.shape[2:] == (self.count,) and image.size and image.dtype.kind in "uif"
            if fits and family(image.dtype) == family(self.dtype):
                return
            found = f"{image.dtype} of shape {image.shape}"
        if self.plain:
            raise InputError(
                f"The image must be an H×W×3 array of uint8 RGB, from 0 to 255, but is {found}. "
                "Convert floats from 0 to 1 with (255 * image).round().astype('uint8')."
            )
        raise InputError(
            f"The image must be an H×W×{self.count} array of {self.dtype}, but is {found}. "
            "Give the values as they are in the files that the model was trained on."
        )

    def scaled(self, image: np.ndarray) -> np.ndarray:
        """H×W×channels: uint8 for 8-bit RGB, and otherwise float32 that is mostly in 0 to 1.

        Values outside the range are compressed by a logarithm, so none is clipped. No data is 0.
        """
        if self.order != tuple(range(1, image.shape[2] + 1)):
            image = image.take(np.subtract(self.order, 1), axis=2)
        if self.low is None or self.high is None:
            return np.asarray(image)
        absent = missing(image, self.nodata)
        # Whole rows, as numpy is slow to broadcast along a short last axis.
        low, high = (
            np.tile(np.array(ends, np.float32), image.shape[1]) for ends in (self.low, self.high)
        )
        with np.errstate(over="ignore", invalid="ignore"):
            values = np.array(image, np.float32, order="C").reshape(len(image), -1)
            values -= low
            values /= high - low
        flat = values.ravel()
        flat[absent.ravel()] = 0
        outside = np.flatnonzero((flat < 0) | (flat > 1))
        ends = flat[outside].clip(0, 1)
        excess = flat[outside] - ends
        flat[outside] = ends + np.sign(excess) * np.log1p(np.abs(excess))
        return values.reshape(image.shape)

    def filled(self, image: np.ndarray) -> np.ndarray:
        """A plain array that scales as the masked array `image` does, but for rounding."""
        if self.low is None or not np.ma.isMaskedArray(image):
            return np.asarray(image)
        lows = np.zeros(self.count)
        lows[np.subtract(self.order, 1)] = self.low
        lows = lows if image.dtype.kind == "f" else lows.round()
        return np.where(np.ma.getmaskarray(image), lows.astype(image.dtype), np.asarray(image))

    def picture(self, image: np.ndarray) -> np.ndarray:
        """H×W×3 uint8, for people to look at: what the encoder sees."""
        first = {key: getattr(self, key) for key in ("order", "low", "high")}
        colours = self.model_copy(update={key: row and row[:3] for key, row in first.items()})
        values = colours.scaled(image)
        return (255 * values.clip(0, 1) + 0.5).astype(np.uint8) if self.low else values

    def converted(self, image: np.ndarray, own: "Intake") -> np.ndarray:
        """An image that `own` describes, laid out as this model takes it.

        If `own` has a range, that is moved onto the model's.
        """
        values = np.asarray(image).take(np.subtract(own.order, 1), axis=2)
        absent = missing(image, own.nodata).take(np.subtract(own.order, 1), axis=2)
        if (own.low, own.high, family(own.dtype)) != (self.low, self.high, family(self.dtype)):
            (start, span), (new_start, new_span) = own.ranges(), self.ranges()
            values = (np.where(absent, start, values) - start) * (new_span / span) + new_start
            if family(self.dtype) != "floats":
                limits = np.iinfo(self.dtype)
                values = values.round().clip(limits.min, limits.max)
            values = values.astype(self.dtype)
        result = np.ma.zeros((*image.shape[:2], self.count), values.dtype)
        result.mask = absent.all(2, keepdims=True).repeat(self.count, 2)
        result[..., np.subtract(self.order, 1)] = np.ma.array(values, mask=absent)
        return result if absent.any() else np.asarray(result)

    def ranges(self) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's start and span."""
        low = np.array(self.low or [0] * len(self.order), np.float32)
        return low, np.array(self.high or 255, np.float32) - low

    def frame_box(self, size: Box, box: Box | None) -> Box | None:
        """What an image of `size` is fitted into, if typical images are fitted into `box`."""
        if not (self.to_scale and self.image_size and box) or size == self.image_size:
            return box
        zoom = fitted_size(*self.image_size, box)[0] / self.image_size[0]
        return max(1, round(zoom * size[0])), max(1, round(zoom * size[1]))

    def tile_for(self, size: Sequence[int]) -> Box | None:
        """The windows in which to segment an image of `size`, or None to take it whole."""
        width, height = (max(side, MIN_WINDOW) for side in self.image_size or DEFAULT_WINDOW)
        is_map = self.image_size and self.to_scale
        is_larger = max(size) > SIZE_TOLERANCE * max(width, height)
        return (width, height) if (is_map and is_larger) or math.prod(size) > MAX_PIXELS else None
