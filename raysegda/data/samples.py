"""What a reader finds in a download, before any file is decoded."""

from dataclasses import dataclass, field
from typing import Literal

from raysegda.data.masks import Encoding
from raysegda.data.sources import SourceFile

# What to do with a mask that is not of its image's size.
Mismatch = Literal["refuse", "resize", "leave out if turned"]
# What the user should know about some files: a sentence, and the files' names.
Remarks = dict[str, list[str]]


@dataclass(frozen=True, slots=True)
class Label:
    file: SourceFile
    encoding: Encoding
    mismatch: Mismatch = "refuse"


@dataclass(frozen=True, slots=True)
class Sample:
    name: str
    image: SourceFile
    label: Label | None
    condition: str = ""

    @property
    def files(self) -> list[SourceFile]:
        return [self.image, self.label.file] if self.label else [self.image]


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
