"""Reading a prepared dataset. docs/formats.md describes what is on disk."""

import os
import threading
from bisect import bisect_right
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

from raysegda.data.images import decode_image, open_upright
from raysegda.errors import InputError, refuse
from raysegda.storage.cache import cache_root, cached_place, fetched, has_room
from raysegda.storage.files import check_version, file_sha256, file_stamp, write_bytes
from raysegda.storage.paths import StorePath, locate

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
# The underscore hides it from tools that read the directory as Parquet.
INDEX = "_index.arrow"
OPEN_SHARDS = 128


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
    fingerprint: str
    split: str | None = None  # of a benchmark dataset, such as "cityscapes val"
    official_count: int | None = None
    conditions: dict[str, int] | None = None  # how many rows each has, in order
    remarks: dict[str, list[str]] = {}  # what `prepare` did to some files, and their names
    source_stamp: str | None = None  # lets a repeated `prepare` see that nothing has changed
    index: StoredFile
    shards: list[StoredFile]


class Dataset:
    """Random access to the rows of a directory or URI of shards."""

    def __init__(
        self, location: str | Path, manifest: Manifest | None = None, fingerprint: str | None = None
    ) -> None:
        """`fingerprint` is the content that the caller has been promised."""
        self.path = locate(location)
        self.location = str(self.path)
        self.manifest = manifest or self._read_manifest()
        if fingerprint not in (None, self.manifest.fingerprint):
            raise InputError(
                f"{self.location} was prepared again, with other content, after this run began. "
                "Restore it, or start a new run in another --out."
            )
        # A dataset that is being written is read only for its contact sheet.
        self._is_cached_on_read = manifest is None
        self._starts = [0, *accumulate(shard.rows for shard in self.manifest.shards)]
        self._reading = threading.Lock()  # A ParquetFile serves one thread at a time.
        self._shard = lru_cache(OPEN_SHARDS)(self._open_shard)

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
        if self._problem(stored):
            self.verify()
        return pa.ipc.open_file((self.path / stored.file).read_bytes()).read_all()

    def class_pixels_per_image(self) -> np.ndarray:
        counts = self.index["class_pixels"].combine_chunks().flatten()
        return counts.to_numpy().reshape(len(self), -1)

    def image(self, row: int) -> np.ndarray:
        return decode_image(self.cell(row, "image"), f"row {row} of {self.location}")

    def label(self, row: int) -> np.ndarray:
        return np.array(open_upright(self.cell(row, "label"), f"row {row} of {self.location}"))

    def verify(self) -> None:
        heading = f"{self.location} is not whole. Restore these files, or prepare it again:"
        refuse(heading, self.problems())

    def problems(self) -> list[str]:
        """Compare every file with its checksum in the manifest, once per machine and change."""
        with ThreadPoolExecutor(4) as pool:
            problems = pool.map(self._problem, [self.manifest.index, *self.manifest.shards])
        return [problem for problem in problems if problem]

    def _problem(self, stored: StoredFile) -> str | None:
        path = self.path / stored.file
        try:
            receipt = cache_root() / "verified" / f"{file_stamp(path)}-{stored.sha256[:16]}"
            if os.path.exists(receipt):  # noqa: PTH110
                return None
            if file_sha256(path) != stored.sha256:
                return f"{stored.file} is damaged"
        except OSError:
            return f"{stored.file} is missing"
        if has_room():
            with suppress(OSError):
                write_bytes(receipt, b"", durable=False)
        return None

    def _open_shard(self, number: int) -> pq.ParquetFile:
        """From an object store, through this machine's copy if there is room for one."""
        path = self.path / self.manifest.shards[number].file
        if isinstance(path, StorePath) and not (
            self._is_cached_on_read and (has_room() or cached_place(path).exists())
        ):
            return pq.ParquetFile(path.call(lambda fs, key: fs.open_input_file(key)))
        return pq.ParquetFile(fetched(path))

    def cell(self, row: int, column: str) -> bytes:
        """The file in the column `image` or `label`."""
        number = bisect_right(self._starts, row) - 1
        group = row - self._starts[number]
        with self._reading:
            cells = self._shard(number).read_row_group(group, [column], use_threads=False)
        return cells[0][0].as_py()
