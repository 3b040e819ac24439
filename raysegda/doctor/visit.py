"""The whole examination: the input, the tracking store, Ray, and each kind of node."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ray

from raysegda.config.loading import as_settings
from raysegda.doctor.findings import Check, Diagnosis, NodeReport
from raysegda.doctor.node import ANSWER_SECONDS, Examination
from raysegda.doctor.subject import Subject, read_subject
from raysegda.doctor.tracking import check_tracking
from raysegda.errors import InputError
from raysegda.runtime.capacity import Slots, divide
from raysegda.runtime.cluster import ray_session
from raysegda.runtime.nodes import usable_nodes
from raysegda.runtime.output import output_to
from raysegda.runtime.pool import worker_pool
from raysegda.runtime.probing import NodeKind, node_kinds
from raysegda.storage.provenance import code_version


def diagnose(
    configs: Sequence[str | Path], overrides: Mapping[str, Any], began: float, minutes: float
) -> Diagnosis:
    """`began` is when the command did, by time.monotonic."""
    with TemporaryDirectory(prefix="raysegda-") as inputs, TemporaryDirectory() as folder:
        scratch = Path(inputs).resolve()
        subject, nodes = read_subject(configs, overrides, scratch), []
        with output_to(Path(folder, "ray.log")):
            checks = [check_tracking()]
            try:
                with ray_session():
                    nodes = _examine_nodes(subject, scratch, began, began + 60 * minutes)
                    count = sum(node.count for node in nodes)
                    checks.append(Check("ray", "ok", f"Workers start. Nodes: {count}."))
            except InputError as error:
                checks.append(Check("ray", "failed", str(error)))
    settings = as_settings(subject.groups[0].experiment.config)
    about = subject.name, subject.trials, settings, subject.notes
    return Diagnosis(code_version(), *about, checks, nodes)


def _start_workers(slots: Slots) -> None:
    """As a run does, and they leave again."""
    with worker_pool(slots) as pool:
        try:
            problem = ray.get(pool.queue.start_up.remote(), timeout=ANSWER_SECONDS)
        except TimeoutError:
            problem = f"No worker started in {ANSWER_SECONDS} s. `ray status` shows what is in use."
    if problem:
        raise InputError(problem)


def _examine_nodes(subject: Subject, scratch: Path, began: float, end: float) -> list[NodeReport]:
    train = subject.groups[0].experiment.config.train
    limit = subject.sweep.options.concurrent if subject.sweep else None
    # An autoscaler is asked for one trial's nodes, not for the whole sweep's.
    slots = divide(usable_nodes(train, 1, None), train, subject.trials, limit)
    _start_workers(replace(slots, trials=1))
    start_up, kinds = time.monotonic() - began, node_kinds()

    def examine(kind: NodeKind) -> NodeReport:
        return Examination(kind, subject, slots, start_up, end).run(scratch)

    threads = ThreadPoolExecutor(len(kinds))
    try:
        return list(threads.map(examine, kinds))
    finally:
        threads.shutdown(wait=False)  # An interrupt must not wait for a compiler.
