"""Reading a prepared dataset. docs/formats.md describes what is on disk."""

import hashlib
import threading
from bisect import bisect_right
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import accumulate
from json import loads
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, Field

from raysegda.data.bands import Bands
from raysegda.data.images import VOID, as_rgb, open_upright
from raysegda.data.intake import Intake
from raysegda.data.masks import MaskValue
from raysegda.data.rasters import read_image
from raysegda.errors import InputError, refuse
from raysegda.storage.cache import fetched, make_room, read_entry, size_limit, write_entry
from raysegda.storage.files import check_version, file_sha256, file_stamp
from raysegda.storage.paths import in_store, locate

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
# The underscore hides it from tools that read the directory as Parquet.
INDEX = "_index.arrow"
RECEIPTS = "_unfinished"
OPEN_SHARDS = 128
# A larger dataset would evict its own shards, and download a whole one for every image.
CACHED_SHARE = 0.25
ADDED_BACKGROUND = "Added the class background"
BY_CLASS = ("classes", "class_pixels", "mask_values")


class StoredFile(BaseModel):
    file: str
    rows: int
    bytes: int
    sha256: str = Field(pattern="^[0-9a-f]{64}$")


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    count: int
    classes: list[str]
    class_pixels: list[int] | None = None
    mask_values: list[MaskValue] | None = None  # what stood for each class in the user's masks
    bands: Bands = Bands()
    to_scale: bool = False  # as in Intake
    tiled: bool = False  # some rows are tiles of larger images
    fingerprint: str
    split: str | None = None  # of a benchmark dataset, such as "cityscapes val"
    official_count: int | None = None
    conditions: dict[str, int] | None = None  # how many rows each has, in order
    remarks: dict[str, list[str]] = {}  # what `prepare` did to some files, and their names
    source_stamp: str | None = None  # lets a repeated `prepare` see that nothing has changed
    index: StoredFile
    shards: list[StoredFile]


class Dataset:
    """Random access to the rows of a directory or URI of shards.

    Whatever is read has the checksums of the manifest that was opened, or the read raises.
    """

    def __init__(
        self,
        location: str | Path,
        manifest: Manifest | None = None,
        fingerprint: str | None = None,
        classes: Sequence[str] | None = None,
    ) -> None:
        """`fingerprint` is the content that the caller has been promised.

        If `classes` are the dataset's own in another order, labels and counts follow that order.
        A background that `prepare` added around outlines is void if they lack it.
        """
        self.path = locate(location)
        self.location = str(self.path)
        self.manifest = manifest or self._read_manifest()
        if fingerprint not in (None, self.manifest.fingerprint):
            raise self._prepared_again()
        # A dataset that is being written is read only for its contact sheet.
        self._is_cached_on_read = manifest is None and bool(in_store(self.path))
        self._starts = [0, *accumulate(shard.rows for shard in self.manifest.shards)]
        self._reading = threading.Lock()  # A ParquetFile serves one thread at a time.
        self._shard = lru_cache(OPEN_SHARDS)(self._open_shard)
        self._verified: set[str] = set()
        self._order: list[int] | None = None  # each class's stored number
        own = self.manifest.classes
        drawn = own[ADDED_BACKGROUND in self.manifest.remarks :]
        if classes and list(classes) != own and sorted(classes) in (sorted(own), sorted(drawn)):
            self._order = [own.index(name) for name in classes]
            lists = {key: getattr(self.manifest, key) for key in BY_CLASS}
            changed = {key: row and [row[k] for k in self._order] for key, row in lists.items()}
            self.manifest = self.manifest.model_copy(update=changed)

    def in_class_order(self, classes: Sequence[str]) -> "Dataset":
        """The same data with its classes in this order, if it has these classes."""
        return Dataset(self.location, fingerprint=self.manifest.fingerprint, classes=classes)

    def _prepared_again(self) -> InputError:
        return InputError(
            f"{self.location} was prepared again, with other content, after this run began. "
            "Restore it, or start a new run in another --out."
        )

    def _read_manifest(self) -> Manifest:
        origin = f"{self.location}/{MANIFEST}"
        try:
            content = dict(loads((self.path / MANIFEST).read_bytes()))
            check_version(content, FORMAT_VERSION, origin)
            return Manifest.model_validate(content)
        except (FileNotFoundError, NotADirectoryError) as error:
            raise InputError(
                f"{self.location} is not a whole prepared dataset: it has no {MANIFEST}. Check the "
                "path, which ends in the split if there are several, or run `raysegda prepare`."
            ) from error
        except OSError as error:
            raise InputError(
                f"Cannot read {origin}: {error}. Check the path and your access."
            ) from error
        except (ValueError, TypeError) as error:
            raise InputError(f"{origin} is damaged. Remove it, and prepare again.") from error

    def __len__(self) -> int:
        return self.manifest.count

    @property
    def labelled(self) -> bool:
        return self.manifest.class_pixels is not None

    @cached_property
    def index(self) -> pa.Table:
        """A row per image: name, width, height and class_pixels."""
        stored = self.manifest.index
        try:
            content = (self.path / stored.file).read_bytes()
        except OSError:
            raise self._failure(stored) from None
        if hashlib.sha256(content).hexdigest() != stored.sha256:
            raise self._failure(stored)
        index = pa.ipc.open_file(content).read_all()
        if not (self._order and self.labelled):
            return index
        counts = [[row[k] for k in self._order] for row in index["class_pixels"].to_pylist()]
        return index.drop_columns("class_pixels").append_column("class_pixels", pa.array(counts))

    def class_pixels_per_image(self) -> np.ndarray:
        counts = self.index["class_pixels"].combine_chunks().flatten()
        return counts.to_numpy().reshape(len(self), -1)

    def image(self, row: int) -> np.ndarray:
        """H×W×bands in the file's own type: a masked array if some of it is no data."""
        data, origin = self.cell(row, "image"), f"row {row} of {self.location}"
        if self.manifest.format_version == 1:
            return as_rgb(open_upright(data, origin))
        image, nodata = read_image(data, origin), self.manifest.bands.nodata
        if nodata is None or not (absent := np.asarray(image) == nodata).any():
            return image
        return np.ma.array(image, mask=absent)

    def picture(self, row: int) -> np.ndarray:
        """H×W×3 uint8, for people to look at."""
        return Intake.of(self.manifest.bands).picture(self.image(row))

    def label(self, row: int) -> np.ndarray:
        mask = np.array(open_upright(self.cell(row, "label"), f"row {row} of {self.location}"))
        if not self._order:
            return mask
        numbers = np.full(256, VOID, np.uint8)
        numbers[self._order] = range(len(self._order))
        return numbers[mask]

    def verify(self) -> None:
        heading = f"{self.location} is not whole. Restore these files, or prepare it again:"
        refuse(heading, self.problems())

    def problems(self) -> list[str]:
        """Compare every file with its checksum in the manifest, once per machine and change."""
        with ThreadPoolExecutor(4) as pool:
            problems = pool.map(self._problem, [self.manifest.index, *self.manifest.shards])
        return [problem for problem in problems if problem]

    def _problem(self, stored: StoredFile) -> str | None:
        try:
            return None if self._verified_stamp(stored) else f"{stored.file} is damaged"
        except OSError:
            return f"{stored.file} is missing"

    def _verified_stamp(self, stored: StoredFile) -> str | None:
        """The file's stamp, if the file has its checksum."""
        path = self.path / stored.file
        stamp = file_stamp(path)
        receipt = f"verified/{stamp}-{stored.sha256[:16]}"
        if receipt not in self._verified and read_entry(receipt) is None:
            if file_sha256(path) != stored.sha256 or file_stamp(path) != stamp:
                return None
            write_entry(receipt, b"")
        self._verified.add(receipt)
        return stamp

    def _failure(self, stored: StoredFile) -> InputError:
        """Why a file is not the one in the manifest."""
        if self._read_manifest().fingerprint != self.manifest.fingerprint:
            return self._prepared_again()
        self.verify()
        return InputError(
            f"Cannot read {self.path / stored.file}. Check it, and repeat the command."
        )

    def _open_shard(self, number: int) -> tuple[pq.ParquetFile, str | None]:
        """The shard and its verified stamp. This machine's copy from a store needs none."""
        stored = self.manifest.shards[number]
        path = self.path / stored.file
        size = sum(shard.bytes for shard in self.manifest.shards)
        if self._is_cached_on_read and size <= CACHED_SHARE * size_limit() and make_room(0):
            return pq.ParquetFile(fetched(path, stored.sha256)), None
        if not (stamp := self._verified_stamp(stored)):
            raise self._failure(stored)
        return pq.ParquetFile(path.open("rb") if in_store(path) else path), stamp

    def cell(self, row: int, column: str) -> bytes:
        """The stored file in the column `image` or `label`."""
        number = bisect_right(self._starts, row) - 1
        stored, group = self.manifest.shards[number], row - self._starts[number]
        with self._reading:
            # A file that was replaced gets a second chance, as its content may be the same.
            for _ in range(2):
                with suppress(OSError, ValueError):
                    shard, stamp = self._shard(number)
                    cells = shard.read_row_group(group, [column], use_threads=False)
                    if stamp is None or stamp == file_stamp(self.path / stored.file):
                        return cells[0][0].as_py()
                self._shard.cache_clear()
        raise self._failure(stored)
