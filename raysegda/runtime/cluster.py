"""Starting or joining Ray. An embedded cluster listens on loopback and contacts nothing."""

import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray

from raysegda.errors import InputError
from raysegda.runtime.internals import environment, private_daemons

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
            with environment(_embedded_settings()), private_daemons():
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


def _embedded_settings() -> dict[str, str]:
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return {
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
        "RAY_TRAIN_METRICS_ENABLED": "0",
        "RAY_enable_metrics_collection": "0",
        "RAY_preload_python_modules": "raysegda.runtime.preload",
        # At Ray's default of 15, any other busy program all but stops training.
        "RAY_worker_niceness": "0",
        # Else a reader is ended between two windows, and the next one imports everything again.
        "RAY_idle_worker_killing_time_threshold_ms": "900000",
    }
