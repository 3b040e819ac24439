"""Starting or joining Ray. An embedded cluster listens on loopback and contacts nothing."""

import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import ray
from ray._private import node, ray_constants, services

from raysegda.errors import InputError

EMBEDDED = "RAYSEGDA_EMBEDDED_RAY"  # set in every process of an embedded cluster
JOIN_SECONDS = 10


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
    handler = signal.getsignal(signal.SIGTERM)
    ray.init(address, **options)
    # Ray would answer SIGTERM by exiting, where the caller may want to unwind.
    if callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def _join(address: str) -> None:
    if "://" in address:
        raise InputError(
            f"RAY_ADDRESS is {address}, which is for use from outside the cluster. Add --detach, "
            "with the dashboard's address, or run this on a node with RAY_ADDRESS=auto."
        )
    try:
        if ":" in address:  # Ray itself would try for many minutes.
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), JOIN_SECONDS).close()
        _init(address)
    except (OSError, ValueError, ray.exceptions.RayError) as error:
        raise InputError(
            f"Cannot join Ray at {address}: {error}\nCheck RAY_ADDRESS and RAY_AUTH_TOKEN, or "
            "unset RAY_ADDRESS to run here."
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
        # Else a reader is ended between two windows, and the next one imports everything again.
        "RAY_idle_worker_killing_time_threshold_ms": "900000",
        "RAY_enable_metrics_collection": "0",
    }
    with (
        patch.dict(os.environ, environment),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and usage statistics off, this process probes cloud metadata
        # addresses, and no setting stops it. Nothing here needs the process.
        patch.object(node.Node, "start_api_server"),
        # A signal to the whole process group, as from `timeout`, would end the daemons, and Ray
        # would then end this process before it has closed its runs. They still die with it.
        patch.object(services, "ConsolePopen", partial(services.ConsolePopen, process_group=0)),
    ):
        yield
