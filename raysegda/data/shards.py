"""Writing samples as Parquet shards. The manifest comes last, so it marks a whole dataset."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raysegda.data.dataset import INDEX, MANIFEST, Dataset, Manifest, StoredFile
from raysegda.data.folder import Sample, read_mask
from raysegda.data.images import VOID, decode_image, encode_png, read_bytes
from raysegda.errors import InputError, refuse
from raysegda.files import exclusive, file_sha256, write_json

SHARD_BYTES = 128 * 2**20
SHARD_ROWS = 128
STAGING_PREFIX = ".preparing-"

INDEX_SCHEMA = pa.schema(
    {
        "name": pa.string(),
        "width": pa.int32(),
        "height": pa.int32(),
        "class_pixels": pa.list_(pa.int64()),
    }
)
SHARD_SCHEMA = pa.schema([*INDEX_SCHEMA, ("image", pa.binary()), ("label", pa.binary())])


@dataclass
class _Shard:
    stored: StoredFile
    index: list[dict[str, Any]]
    digests: list[bytes]
    problems: list[str]


def write_dataset(
    samples: Sequence[Sample],
    classes: list[str],
    out: Path,
    advance: Callable[[int], object] = lambda rows: None,
) -> Manifest:
    """Write `samples` to `out`. A different dataset already there is left as it is."""
    with exclusive(out):
        for abandoned in out.glob(f"{STAGING_PREFIX}*"):
            shutil.rmtree(abandoned)
        with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=out) as name:
            staging = Path(name)
            manifest = _stage(samples, classes, staging, advance)
            _check_replaceable(out, manifest)
            for file in staging.iterdir():
                file.replace(out / file.name)
        write_json(out / MANIFEST, manifest.model_dump(exclude_none=True))
    return manifest


def _check_replaceable(out: Path, manifest: Manifest) -> None:
    if (out / MANIFEST).exists() and Dataset(out).manifest.fingerprint != manifest.fingerprint:
        raise InputError(f"{out} holds a different dataset. Remove it, or choose another OUT.")


def _stage(
    samples: Sequence[Sample], classes: list[str], staging: Path, advance: Callable[[int], object]
) -> Manifest:
    def write(number: int, batch: list[Sample]) -> _Shard:
        return _write_shard(batch, len(classes), staging / f"shard-{number:05d}.parquet", advance)

    batches = list(_batches(samples))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        shards = list(pool.map(write, range(len(batches)), batches))
    refuse("These files cannot be used:", [p for shard in shards for p in shard.problems])

    rows = [row for shard in shards for row in shard.index]
    with pa.ipc.new_file(str(staging / INDEX), INDEX_SCHEMA) as writer:
        writer.write_table(pa.Table.from_pylist(rows, INDEX_SCHEMA))
    counts = [row["class_pixels"] for row in rows if row["class_pixels"] is not None]
    # Of the content alone, so that it survives a move or a newer Parquet writer.
    content = json.dumps(classes).encode() + b"".join(d for s in shards for d in s.digests)
    return Manifest(
        count=len(rows),
        classes=classes,
        class_pixels=np.sum(counts, axis=0).tolist() if counts else None,
        fingerprint=hashlib.sha256(content).hexdigest(),
        index=_stored(staging / INDEX, len(rows)),
        shards=[shard.stored for shard in shards],
    )


def _batches(samples: Sequence[Sample]) -> Iterator[list[Sample]]:
    batch: list[Sample] = []
    size = 0
    for sample in samples:
        batch.append(sample)
        size += sample.image.stat().st_size if sample.image.exists() else 0
        if size >= SHARD_BYTES or len(batch) == SHARD_ROWS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _write_shard(
    samples: list[Sample], class_count: int, path: Path, advance: Callable[[int], object]
) -> _Shard:
    index, digests, problems = [], [], []
    # A row group per image makes a random read cost one image. The cells are compressed already.
    with pq.ParquetWriter(
        str(path), SHARD_SCHEMA, compression="none", use_dictionary=False, write_statistics=False
    ) as writer:
        for sample in samples:
            try:
                row, digest = _encode(sample, class_count)
            except InputError as error:
                problems.append(str(error))
            else:
                writer.write_table(pa.Table.from_pylist([row], SHARD_SCHEMA))
                index.append({key: row[key] for key in INDEX_SCHEMA.names})
                digests.append(digest)
            advance(1)
    return _Shard(_stored(path, len(index)), index, digests, problems)


def _encode(sample: Sample, class_count: int) -> tuple[dict[str, Any], bytes]:
    """The image stays the file it was, which is lossless and no larger."""
    data = read_bytes(sample.image)
    height, width, _ = decode_image(data, sample.image).shape
    row = dict.fromkeys(SHARD_SCHEMA.names) | {
        "name": sample.name,
        "width": width,
        "height": height,
        "image": data,
    }
    digest = hashlib.sha256(data)
    if sample.label is not None:
        mask = read_mask(sample.label, class_count)
        if mask.shape != (height, width):
            raise InputError(
                f"{sample.label} is {mask.shape[1]}×{mask.shape[0]}, but its image is "
                f"{width}×{height} when upright. Export both at one size and rotation."
            )
        row["label"] = encode_png(mask)
        row["class_pixels"] = np.bincount(mask.ravel(), minlength=VOID)[:class_count].tolist()
        digest.update(mask.tobytes())
    return row, digest.digest()


def _stored(path: Path, rows: int) -> StoredFile:
    return StoredFile(file=path.name, rows=rows, sha256=file_sha256(path))
