"""The images that `predict` is given, and the names of the files that it writes for them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np

from raysegda.data.dataset import MANIFEST, Dataset
from raysegda.data.images import find_images, name_clashes
from raysegda.data.rasters import Header, Raster, header_of, load_raster
from raysegda.data.sources import SourceFile
from raysegda.errors import InputError, refuse
from raysegda.storage.outputs import Outputs


@dataclass(frozen=True)
class Picture:
    stem: str
    origin: str
    read: Callable[[], bytes]
    load: Callable[[], Raster]  # into memory
    header: Header = field(default_factory=Header)
    file: SourceFile | None = None

    def decode(self) -> np.ndarray:
        return self.load().read()

    @property
    def is_streamed(self) -> bool:
        """Whether it is read, segmented and written a strip at a time."""
        return self.file is not None and self.header.is_large

    @property
    def _suffixes(self) -> list[str]:
        """A map that is also an ordinary picture gets both."""
        if self.is_streamed or (self.header.georeference and not self.header.bands.plain):
            return [".tif"]
        return [".tif", ".png"] if self.header.georeference else [".png"]

    @property
    def mask_files(self) -> list[str]:
        return [self.stem + suffix for suffix in self._suffixes]

    @property
    def mask_file(self) -> str:
        return self.mask_files[0]

    @property
    def overlay_file(self) -> str:
        return f"overlays/{self.stem}.jpg"

    @property
    def confidence_file(self) -> str:
        return f"confidence/{self.mask_file}"


def find_pictures(locations: Sequence[str], out: Path) -> list[Picture]:
    """The images of files, folders and prepared datasets, without earlier results in `out`."""
    pictures = [p for location in dict.fromkeys(locations) for p in pictures_at(location, out)]
    clashes = name_clashes((picture.stem, picture.origin) for picture in pictures)
    refuse("Their masks would overwrite one another:", clashes)
    return pictures


def pictures_at(location: str, out: Path) -> list[Picture]:
    path = Path(location).expanduser()
    is_dataset = "://" in location or (path / MANIFEST).is_file()
    return _rows(Dataset(location)) if is_dataset else _files(path, out.resolve())


def _rows(dataset: Dataset) -> list[Picture]:
    dataset.verify()
    manifest = dataset.manifest

    def picture(row: int, name: str) -> Picture:
        read, origin = partial(dataset.cell, row, "image"), f"{name} in {dataset.location}"
        header = header_of(read(), origin) if manifest.to_scale else Header(bands=manifest.bands)
        stem = PurePosixPath(name).name
        return Picture(
            stem, origin, read, lambda: Raster(dataset.image(row), manifest.bands), header
        )

    return [picture(*named) for named in enumerate(dataset.index["name"].to_pylist())]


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
    file = SourceFile.at(path)

    try:
        header = header_of(file, path)
    except InputError:
        header = Header()  # It is reported, with the others, when it is decoded.
    return Picture(path.stem, str(path), file.read, partial(load_raster, file), header, file)
