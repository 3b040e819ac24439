"""Applying a model to images with other bands, another range or another size. Needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raysegda.data.bands import Bands, family
from raysegda.data.blending import segment_whole
from raysegda.data.dataset import Dataset
from raysegda.data.images import MAX_TILE, MIN_TILE
from raysegda.data.intake import Intake, channels
from raysegda.errors import InputError
from raysegda.models.interface import Model

# Ranges that differ by more than this factor are not of one sensor.
RANGE_FACTOR = 4


@dataclass(frozen=True)
class Reading:
    """The options of `predict` and `evaluate` for images unlike those that a model knows."""

    bands: Sequence[int] | None = None  # those that stand for model.bands
    rescale: bool = False  # by the images' own statistics
    tile: int | None = None  # the side of the windows for larger images

    def __post_init__(self) -> None:
        if self.bands is not None and min(self.bands, default=0) < 1:
            raise InputError("--bands counts from 1. Give the bands as in --bands 4,3,2.")
        if self.tile is not None and not MIN_TILE <= self.tile <= MAX_TILE:
            raise InputError(f"--tile is {self.tile}. Give {MIN_TILE} to {MAX_TILE:,} pixels.")


class Suited:
    """A model, for the images that `intake` describes."""

    def __init__(self, model: Model, intake: Intake, converts: bool) -> None:
        self.classes, self.unscored, self.trained_on = (
            model.classes,
            model.unscored,
            model.trained_on,
        )
        self.intake, self._model, self._converts = intake, model, converts
        self.at_once = model.at_once

    def _converted(self, image: np.ndarray) -> np.ndarray:
        return self._model.intake.converted(image, self.intake) if self._converts else image

    def probabilities(self, image: np.ndarray) -> np.ndarray:
        return self._model.probabilities(self._converted(image))

    def segment(self, image: np.ndarray) -> np.ndarray:
        if tile := self.intake.tile_for(image.shape[1::-1]):
            return segment_whole(self.probabilities, image, tile)[0]
        return self._model.segment(self._converted(image))

    def segment_with_confidence(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if tile := self.intake.tile_for(image.shape[1::-1]):
            return segment_whole(self.probabilities, image, tile)
        return self._model.segment_with_confidence(self._converted(image))


def suited(model: Model, bands: Bands, to_scale: bool, reading: Reading, origin: object) -> Model:
    """For images of this kind. To be rescaled, `bands` must have been measured."""
    theirs = model.intake
    order = channels(reading.bands) if reading.bands else theirs.matching(bands)
    if order is None or len(order) != len(theirs.order) or max(order) > bands.count:
        own = ",".join(map(str, dict.fromkeys(theirs.order)))
        raise InputError(
            f"{origin} has {bands}, and the model takes the bands {own} of {theirs}. "
            "List those that stand for them, in that order, with --bands."
        )
    if family(bands.dtype) != family(theirs.dtype) and not reading.rescale:
        raise InputError(
            f"{origin} has {bands}, and the model takes {theirs}. Add --rescale to scale the "
            "images by their own statistics, or adapt the model to them."
        )
    facts: dict[str, object] = {
        "image_size": theirs.image_size,
        "to_scale": theirs.to_scale or to_scale,
    }
    facts |= {"image_size": (reading.tile,) * 2, "to_scale": True} if reading.tile else {}
    if not reading.rescale:
        nodata = theirs.nodata if bands.nodata is None else bands.nodata
        facts |= {"low": theirs.low, "high": theirs.high, "nodata": nodata}
    intake = Intake.of(bands, order).model_copy(update=facts)
    layouts = [(i.count, i.order, i.low, i.high, family(i.dtype)) for i in (intake, theirs)]
    return Suited(model, intake, converts=layouts[0] != layouts[1])


def suited_to(model: Model, dataset: Dataset, reading: Reading | None = None) -> Model:
    """A dataset with another type of values is scaled by its own statistics."""
    manifest, reading = dataset.manifest, reading or Reading()
    if isinstance(model, Suited):
        return model
    rescale = reading.rescale or family(manifest.bands.dtype) != family(model.intake.dtype)
    reading = Reading(reading.bands, rescale, reading.tile)
    return suited(model, manifest.bands, manifest.to_scale, reading, dataset.location)


def remarks(model: Model, bands: Bands) -> list[str]:
    """On what a `suited` model leaves out or changes of images whose bands have been measured."""
    assert isinstance(model, Suited)
    intake, theirs, lines = model.intake, model._model.intake, []
    unused = [str(band) for band in range(1, intake.count + 1) if band not in intake.order]
    if unused:
        lines.append(f"The model leaves out these bands of {intake}: {', '.join(unused)}.")
    if (intake.low, intake.high) != (theirs.low, theirs.high):
        lines.append(f"Moved the range of {intake} onto that of the model, which takes {theirs}.")
    elif bands.low and _is_far(Intake.of(bands, intake.order), theirs):
        lines.append(
            "The images' values lie far from those that the model was trained for. If they come "
            "from another sensor or are in other units, add --rescale."
        )
    return lines


def _is_far(found: Intake, expected: Intake) -> bool:
    """In most channels. A narrow range counts only if it is near zero, as in larger units."""
    (low, span), (usual_low, usual_span) = found.ranges(), expected.ranges()
    size, usual_size = (
        np.maximum(abs(a), abs(a + b)) for a, b in (found.ranges(), expected.ranges())
    )
    apart = (low > usual_low + 2 * usual_span) | (low + span < usual_low - usual_span)
    far = apart | (span > RANGE_FACTOR * usual_span) | (RANGE_FACTOR**2 * size < usual_size)
    return bool(far.mean() > 0.5)
