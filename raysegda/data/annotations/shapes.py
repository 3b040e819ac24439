"""Outlines, and drawing them as the tools that wrote them do."""

import base64
import math
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from PIL import Image, ImageDraw
from pycocotools import mask as coco

from raysegda.data.images import VOID, Box, open_upright
from raysegda.data.masks import MaskValue
from raysegda.data.sources import SourceFile
from raysegda.data.tree import Entry
from raysegda.errors import InputError

# What a missing or mistyped field raises.
MALFORMED = (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError)
LINE_WIDTH, POINT_RADIUS = 10, 5  # LabelMe's

Region = tuple[int, int, np.ndarray]  # left, top, and the pixels covered from there


@dataclass(frozen=True, slots=True)
class Shape:
    name: str | None  # None makes its pixels void
    kind: Literal["polygons", "relative polygon", "rle", "runs", "labelme"]
    data: Any


@dataclass(frozen=True)
class Page:
    """What a file says about one image."""

    source: Entry
    image: str  # its name or path, as written there
    size: Box | None
    shapes: list[Shape]
    split: str = ""
    remark: str | None = None


@dataclass(frozen=True)
class Export:
    tool: str
    pages: list[Page]
    classes: list[str] = field(default_factory=list)
    is_ordered: bool = True  # Later shapes lie on top. Otherwise smaller ones do.


def malformed(origin: object, tool: str, error: Exception) -> InputError:
    cause = f"{error} is missing" if isinstance(error, KeyError) else error
    return InputError(
        f"{origin} is not a valid {tool} file ({cause}). Export it again or, if the labels are "
        "elsewhere, name them with --labels."
    )


@dataclass(frozen=True, slots=True)
class Drawing:
    """An image's label, as shapes with their class indices."""

    file: SourceFile
    tool: str
    size: Box | None
    shapes: list[tuple[int, Shape]]
    background: int
    is_ordered: bool

    def mask_values(self, count: int) -> list[MaskValue]:
        return list(range(count))

    def read(self, size: Box, image: object) -> tuple[np.ndarray, None]:
        if self.size not in (None, size):
            raise InputError(
                f"{self.file} outlines {image} at {'×'.join(map(str, self.size or ()))}, but it is "
                f"{size[0]}×{size[1]} when upright. Use the image that was labelled."
            )
        try:
            regions = [(index, _region(shape, *size)) for index, shape in self.shapes]
        except MALFORMED as error:
            raise malformed(f"{self.file}, for {image},", self.tool, error) from error
        if not self.is_ordered:
            regions.sort(key=lambda item: (item[0] != VOID, -np.count_nonzero(item[1][2])))
        mask = np.full(size[::-1], self.background, np.uint8)
        for index, (left, top, covered) in regions:
            covered = covered[max(0, -top) :, max(0, -left) :]
            window = mask[max(0, top) :, max(0, left) :][: len(covered), : covered.shape[1]]
            window[covered[: len(window), : window.shape[1]]] = index
        return mask, None


def _region(shape: Shape, width: int, height: int) -> Region:
    if shape.kind == "labelme":
        return _as_labelme_draws(shape, width, height)
    if shape.kind == "runs":
        left, top, across, down, runs = shape.data
        _check_runs(runs, across * down, 4 * width * height)
        return left, top, np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(down, across)
    if shape.kind == "rle":
        rle = shape.data
        if list(rle["size"]) != [height, width]:
            raise ValueError(f"a mask has the size {rle['size']}")
        if isinstance(rle["counts"], list):
            _check_runs(rle["counts"], width * height, width * height)
            rle = coco.frPyObjects(rle, height, width)
    else:
        scale = (width, height) if shape.kind == "relative polygon" else 1
        polygons = [_points(polygon, width, height, scale) for polygon in shape.data]
        if not (flat := [points.ravel().tolist() for points in polygons if len(points) > 2]):
            return 0, 0, np.zeros((0, 0), bool)
        rle = coco.merge(coco.frPyObjects(flat, height, width))
    covered = coco.decode(rle)
    left, top, across, down = map(int, coco.toBbox(rle))
    return left, top, covered[top : top + down, left : left + across].astype(bool)


def _check_runs(runs: list[int], pixels: int, limit: int) -> None:
    if sum(runs) != pixels or pixels > limit or min(runs) < 0:
        raise ValueError(f"a mask's runs cover {sum(runs):,} of its {pixels:,} pixels")


def _points(values: Any, width: int, height: int, scale: Any = 1) -> np.ndarray:
    points = np.array(values, float).reshape(-1, 2) * scale
    # Drawing takes time and memory in proportion to the outline's length.
    if not (np.abs(points) <= 100 * max(width, height)).all():
        raise ValueError("a point lies far outside the image")
    return points


def _as_labelme_draws(shape: Shape, width: int, height: int) -> Region:
    kind, values, png = shape.data
    points = [(x, y) for x, y in _points(values, width, height).tolist()]
    (x, y), page = points[0], Image.new("1", (width, height))
    if kind == "mask":
        patch = open_upright(base64.b64decode(png or ""), "A mask in a LabelMe file")
        return int(x), int(y), np.asarray(patch.convert("L")) > 0
    draw = ImageDraw.Draw(page)
    if kind in ("circle", "point"):
        radius = math.dist(*points) if kind == "circle" else POINT_RADIUS
        draw.ellipse((x - radius, y - radius, x + radius, y + radius), 1, 1)
    elif kind == "rectangle":
        draw.rectangle([*np.min(points, axis=0), *np.max(points, axis=0)], 1, 1)
    elif kind in ("line", "linestrip"):
        draw.line(points, 1, LINE_WIDTH, "curve")
    elif kind in ("polygon", "oriented_rectangle"):
        draw.polygon(points, 1, 1)
    else:
        raise ValueError(f"the shape type {kind!r} is unknown")
    box = page.getbbox() or (0, 0, 1, 1)
    return box[0], box[1], np.asarray(page.crop(box))
