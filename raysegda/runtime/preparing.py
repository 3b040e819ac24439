"""Writing shards in parallel."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from raysegda.data.prefetch import ahead
from raysegda.data.shards import Receipt, ShardJob
from raysegda.runtime.output import output_to
from raysegda.runtime.progress import progress_bar

# Threads are done with less than this before Ray has started.
RAY_FROM_BYTES = 256 * 2**20


def run_jobs(jobs: Sequence[ShardJob]) -> list[Receipt]:
    size = sum(sample.image.size for job in jobs for sample in job.samples)
    if size < RAY_FROM_BYTES or len(jobs) == 1:
        return _watched(jobs, ahead(ShardJob.run, jobs, os.cpu_count() or 1), None)

    from raysegda.runtime.cluster import ray_session

    with (
        tempfile.TemporaryDirectory() as folder,
        output_to(Path(folder, "ray.log")) as console,
        ray_session(),
    ):
        return _watched(jobs, _on_ray_data(jobs), console)


def _watched(
    jobs: Sequence[ShardJob], coming: Iterable[Receipt], console: Console | None
) -> list[Receipt]:
    receipts = []
    with progress_bar("Preparing", sum(len(job.samples) for job in jobs), console) as advance:
        for job, receipt in zip(jobs, coming, strict=True):
            receipts.append(receipt)
            advance(len(job.samples))
    return receipts


def _on_ray_data(jobs: Sequence[ShardJob]) -> Iterator[Receipt]:
    """Each task reads its own files and writes its own shard. Only receipts come back."""
    import ray.data

    from raysegda.runtime.stream import ordered_and_quiet

    ordered_and_quiet()
    shared = [ray.put(job) for job in jobs]

    def write(row: dict[str, Any]) -> dict[str, str]:
        return {"receipt": ray.get(shared[row["id"]]).run().model_dump_json()}

    receipts = ray.data.range(len(jobs), override_num_blocks=len(jobs)).map(write)
    for block in receipts.iter_batches(batch_size=None):
        yield from map(Receipt.model_validate_json, block["receipt"])
