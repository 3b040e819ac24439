"""Writing a mask, and perhaps a colour overlay, for each image."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

import cv2
import numpy as np
from PIL import Image

from raysegda.data.dataset import MANIFEST, Dataset
from raysegda.data.images import colourise, decode_image, encode_png, find_images, name_clashes
from raysegda.data.prefetch import ahead
from raysegda.data.sources import SourceFile
from raysegda.errors import InputError, refuse
from raysegda.models.allocator import keep_freed_memory
from raysegda.storage.files import atomic

if TYPE_CHECKING:
    from raysegda.models.trained import TrainedModel

OVERLAYS = "overlays"
AHEAD = 3


@dataclass(frozen=True)
class Picture:
    stem: str
    origin: str
    read: Callable[[], bytes]

    def mask_in(self, out: Path) -> Path:
        return out / f"{self.stem}.png"


def find_pictures(locations: Sequence[str], out: Path) -> list[Picture]:
    """The images of files, folders and prepared datasets, checked to be safe to write to `out`."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give a directory as --out.")
    pictures: list[Picture] = []
    for location in dict.fromkeys(locations):
        path = Path(location).expanduser()
        is_dataset = "://" in location or (path / MANIFEST).is_file()
        pictures += _rows(Dataset(location)) if is_dataset else _files(path, out.resolve())
    clashes = name_clashes((picture.stem, picture.origin) for picture in pictures)
    refuse("Their masks would overwrite one another:", clashes)
    return pictures


def _rows(dataset: Dataset) -> list[Picture]:
    dataset.verify()
    return [
        Picture(
            PurePosixPath(name).name,
            f"{name} in {dataset.location}",
            partial(dataset.cell, row, "image"),
        )
        for row, name in enumerate(dataset.index["name"].to_pylist())
    ]


def _files(images: Path, out: Path) -> list[Picture]:
    if (images / "images").is_dir():
        images /= "images"
    found = find_images(images) if images.is_dir() else [images] if images.is_file() else []
    if not found:
        raise InputError(f"There are no images at {images}. Give images, folders or a dataset.")
    folders = {folder.resolve() for folder in {path.parent for path in found}}
    if folders & {out, out / OVERLAYS}:
        raise InputError(
            f"{out} holds some of the images, which masks could overwrite. Choose another --out."
        )
    beside = {above.parent for f in folders for above in (f, *f.parents) if above.name == "images"}
    if out.exists() and any(out.is_relative_to(folder / "labels") for folder in beside):
        raise InputError(f"{out} holds the images' true labels. Choose another --out.")
    return [Picture(path.stem, str(path), SourceFile.at(path).read) for path in found]


def write_masks(
    model: "TrainedModel",
    pictures: list[Picture],
    out: Path,
    overlays: bool,
    advance: Callable[[int], object],
) -> None:
    """A few images are in memory at a time. An unreadable one does not hold up the others."""
    keep_freed_memory()
    problems: list[str] = []

    def decode(picture: Picture) -> np.ndarray | None:
        try:
            return decode_image(picture.read(), picture.origin)
        except InputError as error:
            problems.append(str(error))
            return None

    def segmented() -> Iterator[tuple[Picture, np.ndarray, np.ndarray]]:
        for picture, image in zip(pictures, ahead(decode, pictures, AHEAD), strict=True):
            if image is not None:
                yield picture, image, model.segment(image)

    def write(result: tuple[Picture, np.ndarray, np.ndarray]) -> None:
        picture, image, mask = result
        with atomic(picture.mask_in(out), durable=False) as file:
            file.write_bytes(encode_png(mask))
        if overlays:
            blend = Image.fromarray(cv2.addWeighted(image, 0.5, colourise(mask), 0.5, 0))
            with atomic(out / OVERLAYS / f"{picture.stem}.jpg", durable=False) as file:
                blend.save(file, "JPEG", quality=90)

    for _ in ahead(write, segmented(), AHEAD):
        advance(1)
    refuse(f"Wrote {len(pictures) - len(problems)} masks, but not for these images:", problems)
