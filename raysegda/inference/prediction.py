"""Writing a mask, and perhaps an overlay and a confidence map, for each image."""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

import cv2
import numpy as np
from PIL import Image

from raysegda.data.dataset import MANIFEST, Dataset
from raysegda.data.images import (
    PALETTE,
    colourise,
    decode_image,
    encode_png,
    find_images,
    name_clashes,
    open_upright,
)
from raysegda.data.prefetch import ahead
from raysegda.data.sheets import sheet, tile
from raysegda.data.sources import SourceFile
from raysegda.errors import InputError, refuse
from raysegda.models.allocator import keep_freed_memory
from raysegda.models.interface import Model
from raysegda.storage.documents import as_csv
from raysegda.storage.outputs import Outputs

LEGEND, COLOUR_LEGEND = "legend.csv", "overlays/legend.png"
AHEAD = 3


@dataclass(frozen=True)
class Picture:
    stem: str
    origin: str
    read: Callable[[], bytes]
    decode: Callable[[], np.ndarray]

    @property
    def mask_file(self) -> str:
        return f"{self.stem}.png"

    @property
    def overlay_file(self) -> str:
        return f"overlays/{self.stem}.jpg"

    @property
    def confidence_file(self) -> str:
        return f"confidence/{self.stem}.png"


def find_pictures(locations: Sequence[str], out: Path) -> list[Picture]:
    """The images of files, folders and prepared datasets, without earlier results in `out`."""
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
            partial(dataset.image, row),
        )
        for row, name in enumerate(dataset.index["name"].to_pylist())
    ]


def _files(images: Path, out: Path) -> list[Picture]:
    if (images / "images").is_dir():
        images /= "images"
    found = find_images(images) if images.is_dir() else [images] if images.is_file() else []
    placed = {path: path.parent.resolve() / path.name for path in found}
    if images.resolve() in out.parents:
        earlier = Outputs(out)
        below = {path: p.relative_to(out) for path, p in placed.items() if out in p.parents}
        found = [p for p in found if p not in below or not earlier.lists(below[p].as_posix())]
    if not found:
        raise InputError(f"There are no images at {images}. Give images, folders or a dataset.")
    if any(placed[path].parent == out for path in found):
        raise InputError(
            f"{out} holds some of the images, and masks would be mixed with them. "
            "Choose another --out."
        )
    return list(map(_file, found))


def _file(path: Path) -> Picture:
    read = SourceFile.at(path).read
    return Picture(path.stem, str(path), read, lambda: decode_image(read(), path))


class MaskFolder:
    """The --out of `predict`."""

    def __init__(
        self, out: Path, pictures: list[Picture], overlays: bool, confidence: bool
    ) -> None:
        """Refuses `out` if a file would be replaced that raysegda did not write."""
        self.pictures, self.overlays, self.confidence = pictures, overlays, confidence
        self._of_overlay = {p.overlay_file: p for p in pictures} if overlays else {}
        self._masks = [picture.mask_file for picture in pictures]
        self.outputs = Outputs(out, from_release=self._is_from_release)
        names = [*self._masks, LEGEND]
        names += [*self._of_overlay, COLOUR_LEGEND] if overlays else []
        names += [picture.confidence_file for picture in pictures] if confidence else []
        self.outputs.check(names)

    def _is_from_release(self, name: str) -> bool:
        """Its masks are encoded in a way that editors and libraries do not choose by themselves."""
        out, picture = self.outputs.folder, self._of_overlay.get(name)
        content = (out / name).read_bytes()
        try:
            if picture is None:
                mask = open_upright(content, name)
                return mask.mode == "L" and content == encode_png(np.asarray(mask))
            old = np.asarray(open_upright((out / picture.mask_file).read_bytes(), name))
            return content == _overlay(picture.decode(), old)
        except (InputError, OSError, IndexError, cv2.error):
            return False

    def write(
        self, model: Model, values: np.ndarray | None, advance: Callable[[int], object]
    ) -> None:
        """A few images are in memory at a time. An unreadable one does not hold up the others.

        `values` has each class's number or colour in the masks, in place of its index.
        """
        keep_freed_memory()
        problems: list[str] = []
        self.outputs.write(LEGEND, _legend(model.classes, values))

        def decode(picture: Picture) -> np.ndarray | None:
            try:
                return picture.decode()
            except InputError as error:
                problems.append(str(error))
                return None

        def segmented() -> Iterator[Callable[[], None]]:
            images, legend_due = ahead(decode, self.pictures, AHEAD), self.overlays
            for picture, image in zip(self.pictures, images, strict=True):
                if image is None:
                    continue
                mask, confidence = (
                    model.segment_with_confidence(image)
                    if self.confidence
                    else (model.segment(image), None)
                )
                if legend_due:
                    columns = [("image", [tile(image)]), ("prediction", [tile(mask)])]
                    self.outputs.write(COLOUR_LEGEND, sheet(columns, model.classes))
                    legend_due = False
                yield partial(self._save, picture, image, mask, confidence, values)

        for _ in ahead(lambda save: save(), segmented(), AHEAD):
            advance(1)
        written = len(self.pictures) - len(problems)
        refuse(f"Wrote {written} masks, but not for these images:", problems)

    def _save(
        self,
        picture: Picture,
        image: np.ndarray,
        mask: np.ndarray,
        confidence: np.ndarray | None,
        values: np.ndarray | None,
    ) -> None:
        write = partial(self.outputs.write, durable=False)
        # OpenCV takes colours as BGR.
        table = values if values is None or values.ndim == 1 else values[:, ::-1]
        stored = mask if table is None else table[mask]
        write(picture.mask_file, encode_png(stored))
        if self.overlays:
            write(picture.overlay_file, _overlay(image, mask))
        if confidence is not None:
            write(picture.confidence_file, encode_png(confidence))


def mask_values(dataset: Dataset, classes: list[str]) -> np.ndarray:
    """For each class, the number or RGB colour that it had in the dataset's own masks."""
    manifest = dataset.manifest
    if manifest.mask_values is None:
        raise InputError(
            f"--values: {dataset.location} does not record the values in its masks. "
            "Give a labelled dataset, and prepare it again if an earlier raysegda did."
        )
    own = dict(zip(manifest.classes, manifest.mask_values, strict=True))
    if missing := [name for name in classes if own.get(name) is None]:
        raise InputError(f"--values: {dataset.location} has no value for {', '.join(missing)}.")
    values = np.array([own[name] for name in classes])
    return values.astype(np.min_scalar_type(values.max()))


def _overlay(image: np.ndarray, mask: np.ndarray) -> bytes:
    blend = Image.fromarray(cv2.addWeighted(image, 0.5, colourise(mask), 0.5, 0))
    blend.save(jpeg := io.BytesIO(), "JPEG", quality=90)
    return jpeg.getvalue()


def _legend(classes: list[str], values: np.ndarray | None) -> str:
    def shown(value: np.ndarray) -> int | str:
        return f"#{value.tobytes().hex()}" if value.ndim else int(value)

    values = np.arange(len(classes)) if values is None else values
    rows = [(shown(values[k]), name, shown(PALETTE[k])) for k, name in enumerate(classes)]
    return as_csv([("value", "class", "overlay_colour"), *rows])
