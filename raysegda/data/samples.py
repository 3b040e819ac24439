"""What a reader finds in a download, before any file is decoded."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from raysegda.data.annotations.shapes import Drawing
from raysegda.data.bands import missing
from raysegda.data.images import VOID, Box, resize_mask
from raysegda.data.masks import Encoding, MaskValue
from raysegda.data.rasters import Window
from raysegda.data.rasters.gdal import GdalRaster
from raysegda.data.rasters.masks import as_picture, open_mask
from raysegda.data.sources import SourceFile
from raysegda.data.tree import Entry
from raysegda.errors import InputError

# What to do with a mask that is not of its image's size.
Mismatch = Literal["refuse", "resize", "leave out if turned"]
# What the user should know about some files: a sentence, and the files' names.
Remarks = dict[str, list[str]]

DREW = "Drew the shapes of"
RESIZED = "Resized these labels to their images"
TURNED = "Left out these images, which are turned by 90° against their labels"


@dataclass(frozen=True, slots=True)
class Label:
    file: SourceFile
    encoding: Encoding
    mismatch: Mismatch = "refuse"

    def mask_values(self, count: int) -> list[MaskValue]:
        return self.encoding.mask_values(count)

    def windows(
        self, size: Box, windows: list[Window]
    ) -> Iterator[tuple[np.ndarray | None, str | None]]:
        """For each, the class indices, or None to leave the image out, and a remark.

        `size` is the image's.
        """
        with open_mask(self.file) as file:
            if isinstance(file, bytes):
                mask, remark = self._fitted(*self.encoding.decode(file, self.file), size)
                yield from ((None if mask is None else mask[w], remark) for w in windows)
            elif file.size != size:
                raise wrong_size(self.file, file.size, size)
            else:
                yield from (self._of_window(file, window) for window in windows)

    def _fitted(
        self, mask: np.ndarray, remark: str | None, size: Box
    ) -> tuple[np.ndarray | None, str | None]:
        if mask.shape == size[::-1]:
            return mask, remark
        if self.mismatch == "resize":
            return resize_mask(mask, size), RESIZED
        if self.mismatch == "leave out if turned" and mask.shape == size:
            return None, TURNED
        raise wrong_size(self.file, mask.shape[::-1], size)

    def _of_window(self, file: GdalRaster, window: Window) -> tuple[np.ndarray, str | None]:
        """No data is void, unless its value is a class's: GIS programs often declare 0 so."""
        values, palette = file.as_mask(window)
        encoding = self.encoding.numbered or self.encoding
        nodata = None if file.bands.nodata in encoding.classes else file.bands.nodata
        absent = missing(values, nodata) if values.ndim == 2 else np.False_
        if absent.any():
            values = np.where(absent, np.array(encoding.levels[0]).astype(values.dtype), values)
        mask, remark = self.encoding.of_picture(as_picture(values, palette), b"", self.file)
        return np.where(absent, np.uint8(VOID), mask), remark


def wrong_size(file: SourceFile, found: Sequence[int], size: Box) -> InputError:
    return InputError(
        f"{file} is {found[0]}×{found[1]}, but its image is {size[0]}×{size[1]} when "
        "upright. Export both at one size and rotation."
    )


@dataclass(frozen=True, slots=True)
class Sample:
    name: str
    image: SourceFile
    label: Label | Drawing | None
    condition: str = ""
    valid: SourceFile | None = None  # a mask that is black where the label is void
    nodata: float | None = None  # besides what the file declares
    tile: int | None = None  # the side of the tiles; 0 for none, and None as the image's size asks

    @property
    def files(self) -> list[SourceFile]:
        return [file for file in (self.image, self.label and self.label.file, self.valid) if file]


@dataclass
class Labelling:
    """The images to take from a folder, and their labels."""

    split_of: dict[Entry, str] = field(default_factory=dict)
    labels: dict[Entry, Label | Drawing] = field(default_factory=dict)
    classes: list[str] = field(default_factory=list)
    sources: set[Entry] = field(default_factory=set)  # the files that the labels come from
    remarks: dict[str, Remarks] = field(default_factory=lambda: defaultdict(dict))  # by split
    mentioned: set[Entry] = field(default_factory=set)  # unused files that a remark names
    problems: list[str] = field(default_factory=list)

    def remark(self, text: str, name: str | None = None, split: str = "") -> None:
        self.remarks[split].setdefault(text, []).extend([name] if name else [])

    def leave_out(self, image: Entry) -> None:
        self.remark("Left out images that have no label", image.path.name, image.split)
        self.mentioned.add(image)


@dataclass(frozen=True)
class Split:
    """The samples of one dataset."""

    name: str  # its folder in OUT; empty if it is the only one
    samples: list[Sample]
    classes: list[str]
    title: str | None = None  # such as "cityscapes val"
    official_count: int | None = None
    remarks: Remarks = field(default_factory=dict)
    # Kept until the files are decoded, so that the user gets one list of everything to fix.
    problems: list[str] = field(default_factory=list)

    @property
    def mask_values(self) -> list[MaskValue] | None:
        label = self.samples[0].label
        return label.mask_values(len(self.classes)) if label else None
