"""Sheets of images and masks, for people to look at."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from raysegda.data.dataset import Dataset
from raysegda.data.fonts import draw_text
from raysegda.data.images import PALETTE, VOID, colourise, fit_image, fit_mask

TILE = 256
LINE = 20
FONT_SIZE = 14
GAP = 4
LEGEND_WIDTH = 170
CONTACT_ROWS, CONTACT_COLUMNS = 4, 4

Column = tuple[str, Sequence[np.ndarray]]


def tile(item: np.ndarray) -> np.ndarray:
    """A small RGB picture of an image or a mask."""
    box = TILE, TILE
    return colourise(fit_mask(item, box)) if item.ndim == 2 else fit_image(item, box)


def sheet(columns: Sequence[Column], classes: Sequence[str] = ()) -> bytes:
    """A PNG of titled columns of tiles, above a legend of `classes`."""
    row_height = max(len(picture) for _, tiles in columns for picture in tiles) + GAP
    width = len(columns) * (TILE + GAP) - GAP
    top = LINE + row_height * max(len(tiles) for _, tiles in columns)
    legend = [*enumerate(classes), (VOID, "void")] if classes else []
    across = width // LEGEND_WIDTH
    page = Image.new("RGB", (width, top + LINE * -(-len(legend) // across)), "white")
    draw = ImageDraw.Draw(page)
    for index, (title, tiles) in enumerate(columns):
        left = index * (TILE + GAP)
        draw_text(page, (left, 2), title, FONT_SIZE)
        for row, picture in enumerate(tiles):
            page.paste(Image.fromarray(picture), (left, LINE + row * row_height))
    for place, (index, name) in enumerate(legend):
        x, y = place % across * LEGEND_WIDTH, top + place // across * LINE
        draw.rectangle((x, y + 2, x + FONT_SIZE, y + 2 + FONT_SIZE), tuple(PALETTE[index]))
        draw_text(page, (x + LINE, y), name[:20], FONT_SIZE)
    page.save(png := io.BytesIO(), "PNG", compress_level=1)
    return png.getvalue()


def spread_rows(dataset: Dataset, count: int) -> list[int]:
    return np.unique(np.linspace(0, len(dataset) - 1, count).astype(int)).tolist()


def contact_sheet(dataset: Dataset) -> bytes:
    """Images from all over the dataset, each beside its label as it was decoded."""
    readers = {"image": dataset.picture} | ({"label": dataset.label} if dataset.labelled else {})
    groups = CONTACT_COLUMNS // len(readers)
    rows = spread_rows(dataset, CONTACT_ROWS * groups)
    columns = [
        (title, [tile(read(row)) for row in rows[first::groups]])
        for first in range(min(groups, len(rows)))
        for title, read in readers.items()
    ]
    return sheet(columns, dataset.manifest.classes if dataset.labelled else ())
