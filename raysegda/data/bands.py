"""What a dataset's images hold: their bands, their type of number, and their usual range."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

COLOURS = ("red", "green", "blue")
# They mean "no data" wherever they occur, as many files do not declare them.
SENTINELS, MAX_MAGNITUDE = (-9999, -32768), 1e30
PERCENTILES = 0.5, 99.5
MEASURED_IMAGES, SAMPLED_PIXELS = 100, 2**13  # of a dataset, and of each of those


class Bands(BaseModel):
    """By default, 8-bit RGB. 8-bit grey counts as that too."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    count: int = 3
    dtype: str = "uint8"
    names: tuple[str, ...] = COLOURS  # in lower case; "" for a band without one
    nodata: float | None = None
    # Each band's usual range, once it is measured. 8-bit RGB has none, and is used as it is.
    low: tuple[float, ...] | None = None
    high: tuple[float, ...] | None = None

    @property
    def plain(self) -> bool:
        return (self.count, self.dtype) == (3, "uint8")

    def __str__(self) -> str:
        return described(self.count, self.dtype)

    def colours_first(self) -> list[int]:
        """All bands, counted from 1."""
        named = [self.names.index(name) + 1 for name in COLOURS if name in self.names]
        first = named if len(named) == 3 else []
        return first + [band for band in range(1, self.count + 1) if band not in first]

    def measured(self, samples: Iterable[np.ndarray]) -> "Bands":
        """With the range of these `sample`s. A few extreme pixels do not widen it."""
        if self.plain:
            return self
        low, high = zip(*map(_range, np.concatenate(list(samples)).T), strict=True)
        return self.model_copy(update={"low": low, "high": high})


def common_bands(kinds: Mapping[Bands, Sequence[str]]) -> tuple[Bands, list[str]]:
    """What the images of these kinds, given by name, have in common, or why they do not mix."""
    usual = max(kinds, key=lambda kind: len(kinds[kind]))
    problems = []
    for kind, images in kinds.items():
        shown = ", ".join(images[:5]) + f" and {len(images) - 5:,} more" * (len(images) > 5)
        if (kind.count, family(kind.dtype)) != (usual.count, family(usual.dtype)):
            problems.append(
                f"{shown}: {kind}, but {kinds[usual][0]}: {usual}. Prepare each kind of image as "
                "a dataset of its own, and choose its files with --images."
            )
        elif kind.names != usual.names and sorted(kind.names) == sorted(usual.names):
            problems.append(
                f"{shown}: the bands {', '.join(kind.names)}, but {kinds[usual][0]}: "
                f"{', '.join(usual.names)}. Save all images with one order of bands."
            )
    named = {kind.names for kind in kinds if any(kind.names)}
    declared = {kind.nodata for kind in kinds}
    own = {
        "dtype": np.result_type(*(kind.dtype for kind in kinds)).name,
        "names": named.pop() if len(named) == 1 else ("",) * usual.count,
        "nodata": declared.pop() if len(declared) == 1 else None,
    }
    return usual.model_copy(update=own), problems


def described(count: int, dtype: object) -> str:
    if (count, str(dtype)) == (3, "uint8"):
        return "8-bit RGB or grey"
    return f"{count} band{'s' * (count != 1)} of {dtype}"


def family(dtype: str | np.dtype) -> Literal["bytes", "integers", "floats"]:
    """Within one, the same number usually means the same. Between them it seldom does."""
    kind = np.dtype(dtype)
    return "bytes" if kind == np.uint8 else "floats" if kind.kind == "f" else "integers"


def missing(image: np.ndarray, nodata: float | None = None) -> np.ndarray:
    """Which values are no data: the masked ones of a masked array, NaN, and `nodata`."""
    values, found = np.asarray(image), np.ma.getmaskarray(image)
    with np.errstate(over="ignore"):
        if values.dtype.kind == "f":
            found = found | ~(np.abs(values) < MAX_MAGNITUDE)
        for value in (*SENTINELS * (values.dtype.kind != "u"), *[nodata] * (nodata is not None)):
            found = found | (values == value)
    return found


def empty_pixels(image: np.ndarray, nodata: float | None = None) -> np.ndarray | None:
    """H×W: where no band has data. None if there is no such pixel."""
    if image.dtype.kind == "u" and nodata is None and not np.ma.isMaskedArray(image):
        return None
    if not missing(image[..., 0], nodata).any():
        return None
    empty = np.logical_and.reduce(list(np.moveaxis(missing(image, nodata), 2, 0)))
    return empty if empty.any() else None


def sample(image: np.ndarray, nodata: float | None = None) -> np.ndarray:
    """Pixels × bands, with NaN for no data. The same image gives the same sample."""
    height, width = image.shape[:2]
    places = np.random.default_rng(0).integers(height * width, size=SAMPLED_PIXELS)
    pixels = image[np.divmod(places, width)]
    return np.where(missing(pixels, nodata), np.nan, np.asarray(pixels, np.float64))


def _range(band: np.ndarray) -> tuple[float, float]:
    values = band[~np.isnan(band)]
    if not values.size:
        return 0.0, 1.0
    for low, high in (np.percentile(values, PERCENTILES), (values.min(), values.max())):
        if np.float32(low) < np.float32(high):
            return float(np.float32(low)), float(np.float32(high))
    return float(low), float(low + max(abs(low), 1))
