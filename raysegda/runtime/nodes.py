"""Finding nodes to train on: those that are up, and those that an autoscaler adds when asked."""

import time

import ray
from ray.util import placement_group, remove_placement_group

from raysegda.config.schema import TrainSettings
from raysegda.errors import InputError
from raysegda.runtime.capacity import Resources
from raysegda.runtime.internals import autoscaler_report, started_here
from raysegda.storage.retry import WAITS

# Each trial at once costs the driver's node a process. `sweep.concurrent` may ask for more.
MAX_TRIALS_ASKED = 32
SILENT_SECONDS = 60


def usable_nodes(train: TrainSettings, wanted: int, limit: int | None) -> list[Resources]:
    if started_here():
        return [_this_machine(train)]
    trials = min(wanted, limit or MAX_TRIALS_ASKED)
    if autoscaler_report() is None:
        return _alive()
    for kind in ["GPU", "CPU"] if train.device == "auto" else [train.device.upper()]:
        nodes = _grown(kind, train.workers, trials)
        if _total(nodes, kind) >= train.workers:
            return nodes
        # Too few GPUs are an error, and no reason to use CPUs.
        if kind == "GPU" and train.workers > 1 and _grown(kind, 1, 1, wait=False):
            break
    raise InputError(
        f"train.workers is {train.workers}, but the autoscaler cannot supply a {kind} for each. "
        "Raise its limits, use fewer workers, or change train.device."
    )


def _this_machine(train: TrainSettings) -> Resources:
    from raysegda.models.devices import gpu_problem

    node = ray.cluster_resources()
    if node.get("GPU") and train.device != "cpu" and (problem := gpu_problem()):
        if train.device == "gpu":
            raise InputError(f"train.device is gpu, but {problem}")
        WAITS.warning("Leaving this machine's GPU unused: %s", problem)
        del node["GPU"]
    return node


def _alive(kind: str = "CPU") -> list[Resources]:
    return [n["Resources"] for n in ray.nodes() if n["Alive"] and n["Resources"].get(kind)]


def _total(nodes: list[Resources], kind: str) -> float:
    return sum(node[kind] for node in nodes)


def _grown(kind: str, workers: int, trials: int, wait: bool = True) -> list[Resources]:
    """Ask for a GPU or CPU per worker. Returns once a trial has room, or no more nodes come."""
    if _total(nodes := _alive(kind), kind) >= trials * workers:
        return nodes
    WAITS.warning("Asking the autoscaler for %d × %s.", trials * workers, kind)
    requests = [placement_group([{kind: 1}] * workers) for _ in range(trials)]
    placed = [request.ready() for request in requests]
    last, heard, quiet_rounds, said = autoscaler_report(), time.monotonic(), 0, False
    try:
        # A round that was under way has not seen the requests, so one quiet round proves nothing.
        while quiet_rounds < 2 and time.monotonic() < heard + SILENT_SECONDS:
            ready, pending = ray.wait(placed, num_returns=trials, timeout=0.5)
            if not pending:
                break
            if not (report := autoscaler_report()) or (last and report.stamp == last.stamp):
                continue
            last, heard = report, time.monotonic()
            quiet_rounds = 0 if report.growing else quiet_rounds + 1
            if report.growing and (ready or not wait):
                # The nodes to come are taken to be like the largest here.
                nodes = _alive(kind)
                largest = max(nodes, key=lambda node: node[kind], default={kind: 1.0})
                missing = (trials - report.refused) * workers - _total(nodes, kind)
                return nodes + [largest] * int(-(-missing // largest[kind]))
            if report.growing and not said:
                WAITS.warning("Waiting for those nodes to start. `ray status` shows them.")
                said = True
        return _alive(kind)
    finally:
        for request in requests:
            remove_placement_group(request)
