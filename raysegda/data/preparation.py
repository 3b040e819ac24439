"""From splits to whole datasets. The manifest comes last, so it marks a whole dataset."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from raysegda.data.bands import MEASURED_IMAGES, Bands, common_bands, sample
from raysegda.data.dataset import INDEX, MANIFEST, RECEIPTS, Dataset, Manifest, StoredFile
from raysegda.data.images import is_picture
from raysegda.data.masks import SPECKS
from raysegda.data.prefetch import ahead
from raysegda.data.rows import CUT
from raysegda.data.samples import Remarks, Split
from raysegda.data.shards import INDEX_SCHEMA, Receipt, ShardJob, shard_jobs
from raysegda.data.sheets import contact_sheet, spread_rows
from raysegda.errors import InputError, refuse
from raysegda.storage.files import file_sizes, refuse_overwriting, remove_tree, write_bytes
from raysegda.storage.locks import exclusive
from raysegda.storage.paths import in_store

CONTACT_SHEET = "contact_sheet.png"
UNUSABLE = "These files cannot be used. Fix them and repeat the command, which keeps its progress:"
SHARD_NAME = re.compile(r"shard-\d+\.parquet|\.shard-.*\.partial")
SPECKED_SHARE = 0.1  # In more of the masks than this, stray values are no accident.
# Marks a folder as ours until its manifest does.
MARK, MARK_TEXT = f"{RECEIPTS}/README", b"Repeat `raysegda prepare` to finish this.\n"

# Runs the jobs, and gives their receipts in the same order.
Runner = Callable[[Sequence[ShardJob]], Iterable[Receipt]]


def write_datasets(splits: list[Split], src: Path, out: Path, run: Runner) -> dict[str, Dataset]:
    """Write each split, and each of its conditions inside it, as a dataset.

    Shards from an interrupted call are kept. A different dataset in `out` is left as it is.
    """
    _refuse_writing_into(src, splits, out)
    with exclusive(out):
        if splits[0].name and _existing(out):
            raise _different(out)
        parts = {split.name: _parts(split, out / split.name) for split in splits}
        everything = [part for own in parts.values() for part in own]
        unusable = [problem for split in splits for problem in split.problems]
        # A damaged dataset is written again, but only once its content is known to be the same.
        doubtful = [part for part in everything if part.existing and not part.done]
        if found := _run(doubtful, run):
            refuse(UNUSABLE, unusable + found)
        for part in doubtful:
            part.compare()
        todo = [part for part in everything if not part.done]
        refuse(UNUSABLE, unusable + _run(todo, run))
        for part in todo:
            part.finish()
        for split in splits:
            if split.samples[0].condition:
                _join(split, out / split.name, parts[split.name])
    return {split.name: Dataset(out / split.name) for split in splits}


def _run(parts: list["_Part"], run: Runner) -> list[str]:
    """Do what is left of `parts`, and return the problems with their files."""
    jobs = [(part, job) for part in parts for job in part.begin()]
    for (part, job), receipt in zip(jobs, run([job for _, job in jobs]), strict=True):
        part.receipts[job.number] = receipt
    return [problem for part in parts for problem in part.problems()]


def _refuse_writing_into(src: Path, splits: list[Split], out: Path) -> None:
    tops = {
        file.path.relative_to(src).parts[:-1][:1]
        if _is_below(file.path, src)
        else (file.path.parent,)
        for split in splits
        for found in split.samples
        for file in found.files
        # An annotation file beside the folders does not claim them all.
        if file.member is None and is_picture(file.path)
    }
    sources = [src.joinpath(*top).resolve() for top in tops]
    for split in splits:
        path = out / split.name
        if not in_store(path) and (path == src.resolve() or any(map(path.is_relative_to, sources))):
            raise InputError(f"{path} is among the source files. Choose an OUT beside {src}.")


def _is_below(path: Path, folder: Path) -> bool:
    return path.is_relative_to(folder) and ".." not in path.parts[len(folder.parts) :]


def _parts(split: Split, location: Path) -> list["_Part"]:
    conditions = [(c, list(own)) for c, own in groupby(split.samples, lambda s: s.condition)]
    if not conditions or not conditions[0][0]:
        return [_Part(split, location)]
    joined = _existing(location)
    if joined and list(joined.manifest.conditions or []) != [name for name, _ in conditions]:
        raise _different(location)
    return [
        _Part(Split(name, own, split.classes, f"{split.title} {name}"), location / name)
        for name, own in conditions
    ]


def _existing(folder: Path) -> Dataset | None:
    """The dataset in `folder`. Refuses a folder where writing one would replace other files."""
    mark = folder / MARK
    dataset = Dataset(folder) if (folder / MANIFEST).exists() else None
    if not (mark.is_file() and mark.read_bytes() == MARK_TEXT):
        shards = filter(SHARD_NAME.fullmatch, file_sizes(folder))
        taken = [] if dataset else [INDEX, CONTACT_SHEET, *shards]
        refuse_overwriting(folder, taken + [RECEIPTS] * any((folder / RECEIPTS).glob("[!.]*")))
    return dataset


def _different(location: Path) -> InputError:
    return InputError(f"{location} holds a different dataset. Remove it, or choose another OUT.")


class _Part:
    """A dataset with shards of its own: a split, or one condition of it."""

    def __init__(self, split: Split, location: Path) -> None:
        self.split, self.folder = split, location
        self.jobs = shard_jobs(self.folder, split.samples, len(split.classes))
        self.stamp = _digest([split.classes, *(job.stamp for job in self.jobs)])
        self.receipts: dict[int, Receipt] = {}
        self.existing = _existing(self.folder)
        self.done = False
        if self.existing:
            manifest = self.existing.manifest
            has_more = manifest.count > len(split.samples) and not manifest.tiled
            if manifest.classes != split.classes or has_more:
                raise _different(location)
            self.done = manifest.source_stamp == self.stamp and not self.existing.problems()

    def begin(self) -> list[ShardJob]:
        """The jobs that are left."""
        if self.existing:
            return [replace(job, dry=True) for job in self.jobs]
        write_bytes(self.folder / MARK, MARK_TEXT)
        sizes = file_sizes(self.folder)
        if MANIFEST in sizes:
            (self.folder / MANIFEST).unlink()
        earlier = {job.number: job.earlier_receipt(sizes) for job in self.jobs}
        self.receipts = {number: receipt for number, receipt in earlier.items() if receipt}
        return [job for job in self.jobs if job.number not in self.receipts]

    def ordered(self) -> list[Receipt]:
        return [self.receipts[job.number] for job in self.jobs]

    def problems(self) -> list[str]:
        problems = [problem for receipt in self.ordered() for problem in receipt.problems]
        specked = self._remarks().get(SPECKS, [])
        if len(specked) > SPECKED_SHARE * len(self.split.samples):
            problems.append(
                f"The masks of {', '.join(specked[:5])} hold values of no class. As {len(specked)} "
                "masks do, that may be a class: prepare without --classes to see the values, and "
                "list them as `NAME = VALUE` or `void = VALUE`."
            )
        return problems + self._bands()[1]

    def _bands(self) -> tuple[Bands, list[str]]:
        kinds = _merged(receipt.kinds for receipt in self.ordered())
        parsed = {Bands.model_validate_json(kind): names for kind, names in kinds.items()}
        return common_bands(parsed) if parsed else (Bands(), [])

    def _remarks(self) -> Remarks:
        return _merged([self.split.remarks, *(receipt.remarks for receipt in self.ordered())])

    def _fingerprint(self) -> str:
        """Of the content alone, so that it survives a move or a newer Parquet writer."""
        return _digest([self.split.classes, *(d for r in self.ordered() for d in r.digests)])

    def compare(self) -> None:
        assert self.existing is not None
        manifest = self.existing.manifest
        names = [row["name"] for receipt in self.ordered() for row in receipt.index]
        if manifest.fingerprint != self._fingerprint():
            raise _different(self.folder)
        # Files that were only renamed are written again, under their new names.
        self.done = (
            not self.existing.problems() and self.existing.index["name"].to_pylist() == names
        )
        if self.done:
            current = manifest.model_copy(
                update=self._own() | {"mask_values": self.split.mask_values}
            )
            _write_manifest(self.folder, current)
        self.existing = None

    def finish(self) -> None:
        receipts, sizes = self.ordered(), file_sizes(self.folder)
        shards = [receipt.stored for receipt in receipts if receipt.stored]
        if any(sizes.get(shard.file) != shard.bytes for shard in shards):
            raise InputError(
                f"The cluster's nodes wrote shards that this machine cannot see at "
                f"{self.folder}. Choose an OUT on a shared disk or in an object store."
            )
        for name in sizes.keys() - {shard.file for shard in shards}:
            if SHARD_NAME.fullmatch(name):
                (self.folder / name).unlink()
        index = pa.Table.from_pylist([row for r in receipts for row in r.index], INDEX_SCHEMA)
        if not len(index):
            raise InputError(f"No image is left for {self.folder}. Check the download.")
        imagery = {
            "bands": self._bands()[0],
            "to_scale": 2 * sum(receipt.to_scale for receipt in receipts) > len(index),
            "tiled": CUT in self._remarks(),
        }
        _publish(self.split, self.folder, index, shards, self._own() | imagery)

    def _own(self) -> dict[str, Any]:
        fingerprint, remarks = self._fingerprint(), self._remarks()
        return {"fingerprint": fingerprint, "source_stamp": self.stamp, "remarks": remarks}


def _join(split: Split, folder: Path, parts: list[_Part]) -> None:
    """A split's manifest lists its conditions' shards, so that they are stored once."""
    datasets = {part.split.name: Dataset(part.folder) for part in parts}
    manifests = [dataset.manifest for dataset in datasets.values()]
    shards = [
        shard.model_copy(update={"file": f"{condition}/{shard.file}"})
        for condition, dataset in datasets.items()
        for shard in dataset.manifest.shards
    ]
    own = {
        "fingerprint": _digest([manifest.fingerprint for manifest in manifests]),
        "bands": manifests[0].bands,
        "conditions": {condition: len(dataset) for condition, dataset in datasets.items()},
        "remarks": _merged([split.remarks, *(manifest.remarks for manifest in manifests)]),
    }
    index = pa.concat_tables(dataset.index for dataset in datasets.values())
    _publish(split, folder, index, shards, own)


def _publish(
    split: Split, folder: Path, index: pa.Table, shards: list[StoredFile], own: dict[str, Any]
) -> None:
    with pa.ipc.new_file(buffer := pa.BufferOutputStream(), INDEX_SCHEMA) as writer:
        writer.write_table(index)
    content = buffer.getvalue().to_pybytes()
    write_bytes(folder / MARK, MARK_TEXT)
    write_bytes(folder / INDEX, content)
    sha256 = hashlib.sha256(content).hexdigest()
    counts = index["class_pixels"].drop_null().to_pylist()
    manifest = Manifest(
        count=len(index),
        classes=split.classes,
        class_pixels=np.sum(counts, axis=0).tolist() if counts else None,
        mask_values=split.mask_values,
        split=split.title,
        official_count=split.official_count,
        index=StoredFile(file=INDEX, rows=len(index), bytes=len(content), sha256=sha256),
        shards=shards,
        **own,
    )
    manifest = _measured(Dataset(folder, manifest))
    write_bytes(folder / CONTACT_SHEET, contact_sheet(Dataset(folder, manifest)))
    _write_manifest(folder, manifest)
    remove_tree(folder / RECEIPTS)


def _measured(dataset: Dataset) -> Manifest:
    """Its manifest, with each band's range and a remark on where there is no data."""
    manifest = dataset.manifest
    if manifest.bands.plain and manifest.bands.nodata is None:
        return manifest
    rows = spread_rows(dataset, MEASURED_IMAGES)
    samples = list(ahead(lambda row: sample(dataset.image(row)), rows, 2))
    shares = np.isnan(np.concatenate(samples)).mean(0)
    gaps = [f"{share:.2%} of band {k + 1}" for k, share in enumerate(shares) if share]
    gaps = [f"{shares[0]:.2%} of each band"] if gaps and not np.ptp(shares) else gaps
    remarks: Remarks = manifest.remarks | (
        {f"No data in about {', '.join(gaps)}": []} if gaps else {}
    )
    return manifest.model_copy(
        update={"bands": manifest.bands.measured(samples), "remarks": remarks}
    )


def _write_manifest(folder: Path, manifest: Manifest) -> None:
    write_bytes(folder / MANIFEST, manifest.model_dump_json(indent=2, exclude_none=True).encode())


def _merged(several: Iterable[Remarks]) -> Remarks:
    merged: Remarks = {}
    for remarks in several:
        for text, names in remarks.items():
            merged.setdefault(text, []).extend(names)
    return merged


def _digest(content: list[Any]) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
