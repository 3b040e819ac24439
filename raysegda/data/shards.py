"""Writing one Parquet shard, with a receipt from which an interrupted `prepare` continues."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from raysegda.data.dataset import RECEIPTS, StoredFile
from raysegda.data.images import VOID, Box, encode_png, open_photo, open_single
from raysegda.data.masks import brightness, value_counts
from raysegda.data.samples import Remarks, Sample, wrong_size
from raysegda.data.sources import SourceFile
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

BLANK = "Kept these images, although they are blank"


class Receipt(BaseModel):
    stamp: str
    stored: StoredFile | None = None
    index: list[dict[str, Any]] = []
    digests: list[str] = []
    remarks: Remarks = {}
    problems: list[str] = []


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
                    if row := self._row(sample, receipt):
                        writer.write_table(pa.Table.from_pylist([row], SHARD_SCHEMA))
                        receipt.index.append({key: row.get(key) for key in INDEX_SCHEMA.names})
                except InputError as error:
                    receipt.problems.append(str(error))

    def _row(self, sample: Sample, receipt: Receipt) -> dict[str, Any] | None:
        """The image stays the file it was, which is lossless and no larger."""

        def remark(text: str) -> None:
            receipt.remarks.setdefault(text, []).append(sample.name)

        data, label = sample.image.read(), sample.label
        image = open_photo(data, sample.image)
        width, height = image.size
        row: dict[str, Any] = {"name": sample.name, "width": width, "height": height, "image": data}
        digest = hashlib.sha256(data)
        if label:
            mask, note = label.read(image.size, sample.image)
            if note:
                remark(note)
            if mask is None:
                return None
            if sample.valid:
                mask = np.where(_inside(sample.valid, image.size), mask, np.uint8(VOID))
            row["label"] = encode_png(mask)
            row["class_pixels"] = value_counts(mask)[: self.class_count].tolist()
            digest.update(mask.tobytes())
        if image.getcolors(1):
            remark(BLANK)
        receipt.digests.append(digest.hexdigest())
        return row


def _inside(valid: SourceFile, size: Box) -> np.ndarray:
    """The bright pixels of a mask of 0 and 1, or of black and white."""
    greys = brightness(open_single(valid.read(), valid))
    if greys.shape != size[::-1]:
        raise wrong_size(valid, greys, size)
    return greys > greys.max() / 2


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
