"""Reading a prepared dataset. docs/formats.md describes what is on disk."""

import hashlib
from bisect import bisect_right
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache
from itertools import accumulate
from json import loads
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs
from pydantic import BaseModel

from raysegda.data.images import decode_image, open_upright
from raysegda.errors import InputError, refuse
from raysegda.files import check_version

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
# The underscore hides it from tools that read the directory as Parquet.
INDEX = "_index.arrow"
OPEN_SHARDS = 128


class StoredFile(BaseModel):
    file: str
    rows: int
    sha256: str


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    count: int
    classes: list[str]
    class_pixels: list[int] | None = None
    fingerprint: str
    index: StoredFile
    shards: list[StoredFile]


def absolute(location: str | Path) -> str:
    """A location that means the same in every process."""
    return str(location) if "://" in str(location) else str(Path(location).expanduser().resolve())


class Dataset:
    """Random access to the rows of a directory or URI of shards."""

    _root: str

    def __init__(self, location: str | Path) -> None:
        self.location = absolute(location)
        try:
            self._fs, self._root = (
                fs.FileSystem.from_uri(self.location)
                if "://" in self.location
                else (fs.LocalFileSystem(), self.location)
            )
            with self._open(MANIFEST) as file:
                content = dict(loads(file.read()))
            check_version(content, FORMAT_VERSION, f"{location}/{MANIFEST}")
            self.manifest = Manifest.model_validate(content)
        except OSError as error:
            raise InputError(
                f"{location} is not a prepared dataset: cannot read its {MANIFEST}. "
                "Check the path, or create it with `raysegda prepare`."
            ) from error
        except (ValueError, TypeError) as error:
            raise InputError(f"{location}/{MANIFEST} is damaged. Prepare it again.") from error
        self._starts = [0, *accumulate(shard.rows for shard in self.manifest.shards)]
        self._shard = lru_cache(OPEN_SHARDS)(self._open_shard)

    def __len__(self) -> int:
        return self.manifest.count

    @property
    def labelled(self) -> bool:
        return self.manifest.class_pixels is not None

    @cached_property
    def index(self) -> pa.Table:
        """A row per image: name, width, height and class_pixels."""
        with self._open(self.manifest.index.file) as file:
            return pa.ipc.open_file(file).read_all()

    def class_pixels_per_image(self) -> np.ndarray:
        counts = self.index["class_pixels"].combine_chunks().flatten()
        return counts.to_numpy().reshape(len(self), -1)

    def image(self, row: int) -> np.ndarray:
        return decode_image(self._cell(row, "image"), f"row {row} of {self.location}")

    def label(self, row: int) -> np.ndarray:
        return np.array(open_upright(self._cell(row, "label"), f"row {row} of {self.location}"))

    def verify(self) -> None:
        """Compare every file with its checksum in the manifest."""
        with ThreadPoolExecutor() as pool:
            problems = pool.map(self._problem, [self.manifest.index, *self.manifest.shards])
        heading = f"{self.location} is not whole. Restore these files, or prepare it again:"
        refuse(heading, [problem for problem in problems if problem])

    def _problem(self, stored: StoredFile) -> str | None:
        try:
            with self._open(stored.file) as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError:
            return f"{stored.file} is missing"
        return None if digest == stored.sha256 else f"{stored.file} is damaged"

    def _open(self, name: str) -> pa.NativeFile:
        return self._fs.open_input_file(f"{self._root}/{name}")

    def _open_shard(self, number: int) -> pq.ParquetFile:
        return pq.ParquetFile(self._open(self.manifest.shards[number].file))

    def _cell(self, row: int, column: str) -> bytes:
        number = bisect_right(self._starts, row) - 1
        group = row - self._starts[number]
        return self._shard(number).read_row_group(group, [column], use_threads=False)[0][0].as_py()
