"""Writing one Parquet shard, with a receipt from which an interrupted `prepare` continues."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from raysegda.data.dataset import RECEIPTS, StoredFile
from raysegda.data.rows import Rows
from raysegda.data.samples import Remarks, Sample
from raysegda.errors import InputError
from raysegda.storage.files import atomic, file_sha256, write_bytes

SHARD_BYTES = 128 * 2**20
SHARD_ROWS = 128

INDEX_SCHEMA = pa.schema(
    {
        "name": pa.string(),
        "width": pa.int32(),
        "height": pa.int32(),
        "class_pixels": pa.list_(pa.int64()),
    }
)
SHARD_SCHEMA = pa.schema([*INDEX_SCHEMA, ("image", pa.binary()), ("label", pa.binary())])


class Receipt(BaseModel):
    stamp: str
    stored: StoredFile | None = None
    index: list[dict[str, Any]] = []
    digests: list[str] = []
    remarks: Remarks = {}
    problems: list[str] = []
    kinds: dict[str, list[str]] = {}  # the images' names, by their Bands as JSON
    to_scale: int = 0  # how many images are maps or tiles


@dataclass(frozen=True)
class ShardJob:
    folder: Path
    number: int
    samples: list[Sample]
    class_count: int
    dry: bool = False  # only find the content's digests

    @property
    def file(self) -> str:
        return f"shard-{self.number:05d}.parquet"

    @property
    def stamp(self) -> str:
        """Changes with any of the files or their meaning."""
        return hashlib.sha256(repr((self.samples, self.class_count)).encode()).hexdigest()

    @property
    def _receipt_file(self) -> Path:
        return self.folder / RECEIPTS / f"{self.file}.json"

    def earlier_receipt(self, sizes: dict[str, int]) -> Receipt | None:
        with suppress(OSError, ValueError):
            receipt = Receipt.model_validate_json(self._receipt_file.read_bytes())
            whole = receipt.stored and receipt.stored.bytes == sizes.get(self.file)
            return receipt if whole and receipt.stamp == self.stamp else None
        return None

    def run(self) -> Receipt:
        receipt = Receipt(stamp=self.stamp)
        if self.dry:
            self._write(pa.MockOutputStream(), receipt)
            return receipt
        with atomic(self.folder / self.file) as partial:
            self._write(str(partial), receipt)
            size, sha256 = partial.stat().st_size, file_sha256(partial)
        receipt.stored = StoredFile(
            file=self.file, rows=len(receipt.index), bytes=size, sha256=sha256
        )
        if not receipt.problems:
            write_bytes(self._receipt_file, receipt.model_dump_json().encode())
        return receipt

    def _write(self, sink: Any, receipt: Receipt) -> None:
        # A row group per image makes a random read cost one image, and each is compressed already.
        with pq.ParquetWriter(
            sink, SHARD_SCHEMA, compression="none", use_dictionary=False, write_statistics=False
        ) as writer:
            for sample in self.samples:
                try:
                    self._add(sample, writer, receipt)
                except InputError as error:
                    receipt.problems.append(str(error))

    def _add(self, sample: Sample, writer: pq.ParquetWriter, receipt: Receipt) -> None:
        rows, before = Rows(sample, self.class_count), len(receipt.index)
        for row in rows:
            writer.write_table(pa.Table.from_pylist([row.cells], SHARD_SCHEMA))
            receipt.index.append({key: row.cells.get(key) for key in INDEX_SCHEMA.names})
            receipt.digests.append(row.digest)
        for text in sorted(rows.remarks):
            receipt.remarks.setdefault(text, []).append(sample.name)
        if added := len(receipt.index) - before:
            receipt.kinds.setdefault(rows.bands.model_dump_json(), []).append(sample.name)
            receipt.to_scale += added * rows.to_scale


def shard_jobs(folder: Path, samples: Sequence[Sample], class_count: int) -> list[ShardJob]:
    return [ShardJob(folder, n, batch, class_count) for n, batch in enumerate(_batches(samples))]


def _batches(samples: Sequence[Sample]) -> Iterator[list[Sample]]:
    batch: list[Sample] = []
    size = 0
    for sample in samples:
        batch.append(sample)
        size += sample.image.size
        if size >= SHARD_BYTES or len(batch) == SHARD_ROWS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
