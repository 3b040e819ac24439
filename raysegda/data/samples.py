"""What a reader finds in a download, before any file is decoded."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from raysegda.data.annotations.shapes import Drawing
from raysegda.data.images import Box, resize_mask
from raysegda.data.masks import Encoding, MaskValue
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

    def read(self, size: Box, image: object) -> tuple[np.ndarray | None, str | None]:
        """The class indices at the image's `size`, or None to leave it out, and a remark."""
        mask, remark = self.encoding.decode(self.file.read(), self.file)
        if mask.shape == size[::-1]:
            return mask, remark
        if self.mismatch == "resize":
            return resize_mask(mask, size), RESIZED
        if self.mismatch == "leave out if turned" and mask.shape == size:
            return None, TURNED
        raise wrong_size(self.file, mask, size)


def wrong_size(file: SourceFile, mask: np.ndarray, size: Box) -> InputError:
    return InputError(
        f"{file} is {mask.shape[1]}×{mask.shape[0]}, but its image is {size[0]}×{size[1]} when "
        "upright. Export both at one size and rotation."
    )


@dataclass(frozen=True, slots=True)
class Sample:
    name: str
    image: SourceFile
    label: Label | Drawing | None
    condition: str = ""
    valid: SourceFile | None = None  # a mask that is black where the label is void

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
