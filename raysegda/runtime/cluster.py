"""Starting or joining Ray. An embedded cluster listens on loopback and contacts nothing."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import ray
from ray._private import node, ray_constants

from raysegda.config.schema import TrainSettings
from raysegda.errors import InputError

EMBEDDED = "RAYSEGDA_EMBEDDED_RAY"  # set in every process of an embedded cluster
MAX_THREADS_PER_GPU = 4
# Two small trials use a CPU better than one, as each works while the other starts up.
CPU_TRIALS, CPU_TRIAL_BYTES = 2, 6 * 2**30


@dataclass(frozen=True)
class Slots:
    """How the cluster is divided."""

    trials: int  # that run at once
    workers: int  # per trial
    threads: int  # per worker
    gpus: float  # per worker


@contextmanager
def ray_session() -> Iterator[None]:
    """Use the caller's Ray if it has one, else the one at RAY_ADDRESS, else an embedded one."""
    if ray.is_initialized():
        yield
        return
    address = os.environ.get("RAY_ADDRESS")
    try:
        if address:
            _join(address)
            yield
        else:
            with _private():
                _init("local", include_dashboard=False)
                yield
    finally:
        ray.shutdown()


def _init(address: str, **options: Any) -> None:
    # Ray would answer SIGTERM by exiting, where the caller may want to unwind.
    with patch.object(ray._private.utils, "set_sigterm_handler"):
        ray.init(address, **options)


def _join(address: str) -> None:
    try:
        _init(address)
    except ConnectionError as error:
        raise InputError(
            f"Cannot reach Ray at {address}: {error}\nFix RAY_ADDRESS, or unset it to run here."
        ) from error


@contextmanager
def _private() -> Iterator[None]:
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = {
        EMBEDDED: "1",
        # Despite its name, this keeps Ray on 127.0.0.1 on Linux too.
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
        "RAY_TRAIN_METRICS_ENABLED": "0",
        # At Ray's default of 15, any other busy program all but stops training.
        "RAY_worker_niceness": "0",
        "RAY_enable_metrics_collection": "0",
    }
    with (
        patch.dict(os.environ, environment),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and usage statistics off, this process probes cloud metadata
        # addresses, and no setting stops it. Nothing here needs the process.
        patch.object(node.Node, "start_api_server"),
    ):
        yield


def divide(train: TrainSettings, wanted: int, limit: int | None = None) -> Slots:
    """Share the cluster among up to `wanted` trials, `limit` at once if that is set."""
    total = ray.cluster_resources()
    nodes = [n["Resources"] for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU")]
    cpus, gpus = int(total.get("CPU", 0)), int(total.get("GPU", 0))
    # Half a CPU per worker is the least it can reserve, and the trial's driver needs a sliver.
    capacity, unit = (gpus, "GPUs") if gpus else (2 * cpus - 1, f"places on its {cpus} CPUs")
    if train.workers > capacity:
        raise InputError(
            f"train.workers is {train.workers}, but the cluster has {capacity} {unit}. Use fewer "
            f"workers; train.groups={train.workers} keeps the batch."
        )
    # Workers of one run cannot share a GPU, but runs of one worker can.
    sharing = -(-min(limit, wanted) // gpus) if gpus and limit and train.workers == 1 else 1
    capacity *= sharing
    if gpus or limit:
        at_once = min(capacity // train.workers, limit or capacity)
    else:
        by_memory = int(total.get("memory", 0) // CPU_TRIAL_BYTES)
        at_once = min(CPU_TRIALS * len(nodes), min(cpus, by_memory) // train.workers)
    trials = max(1, min(wanted, at_once))
    per_node = -(-trials * train.workers // len(nodes))
    threads = max(1, int(min(resources["CPU"] for resources in nodes)) // per_node)
    if not gpus:
        return Slots(trials, train.workers, threads, 0)
    # Rounded down, as Ray counts in ten-thousandths.
    return Slots(
        trials, train.workers, min(threads, MAX_THREADS_PER_GPU), 10_000 // sharing / 10_000
    )
