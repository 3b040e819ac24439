"""What the cluster has or can grow to, and how trials share it."""

from dataclasses import dataclass

import ray
from ray._private.state import state

from raysegda.config.schema import TrainSettings
from raysegda.errors import InputError

MAX_THREADS_PER_GPU = 4
# Two small trials use a CPU better than one, as each works while the other starts up.
CPU_TRIALS, CPU_TRIAL_BYTES = 2, 6 * 2**30
UNLIMITED_NODES = 1024

Resources = dict[str, float]


@dataclass(frozen=True)
class Slots:
    """How the cluster is divided."""

    trials: int  # that run at once
    workers: int  # per trial
    threads: int  # per worker
    gpus: float  # per worker


def possible_nodes() -> list[Resources]:
    """With an autoscaler, those that it may start. It may have none of them up now."""
    config = state.get_cluster_config()
    nodes = [
        dict(group.resources)
        for group in (config.node_group_configs if config else [])
        for _ in range(UNLIMITED_NODES if group.max_count < 0 else group.max_count)
    ]
    alive = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return max(
        nodes, alive, key=lambda own: [sum(n.get(k, 0) for n in own) for k in ("GPU", "CPU")]
    )


def divide(nodes: list[Resources], train: TrainSettings, wanted: int, limit: int | None) -> Slots:
    """Share `nodes` among up to `wanted` trials, `limit` at once if that is set."""
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    nodes = [node for node in nodes if node.get("CPU") and (node.get("GPU") or not gpus)]
    cpus = int(sum(node["CPU"] for node in nodes))
    # Half a CPU per worker is the least it can reserve, and Tune's trials need a sliver.
    capacity, unit = (gpus, "GPUs") if gpus else (max(2 * cpus - 1, 0), f"places on {cpus} CPUs")
    if train.workers > capacity or not nodes:
        raise InputError(
            f"train.workers is {train.workers}, but the cluster can supply only {capacity} {unit}. "
            f"Add nodes, or use fewer workers; train.groups={train.workers} keeps the batch."
        )
    # Workers of one run cannot share a GPU, but runs of one worker can.
    sharing = -(-min(limit, wanted) // gpus) if gpus and limit and train.workers == 1 else 1
    capacity *= sharing
    if gpus or limit:
        at_once = min(capacity // train.workers, limit or capacity)
    else:
        by_memory = int(
            sum(node.get("memory", CPU_TRIAL_BYTES) for node in nodes) // CPU_TRIAL_BYTES
        )
        at_once = min(CPU_TRIALS * len(nodes), min(cpus, by_memory) // train.workers)
    trials = max(1, min(wanted, at_once))
    if gpus:
        share = min(node["CPU"] / node["GPU"] for node in nodes) / sharing
        # Rounded down, as Ray counts in ten-thousandths.
        threads, fraction = min(max(1, int(share)), MAX_THREADS_PER_GPU), 10_000 // sharing / 10_000
        return Slots(trials, train.workers, threads, fraction)
    per_node = -(-trials * train.workers // len(nodes))
    return Slots(trials, train.workers, max(1, int(min(n["CPU"] for n in nodes)) // per_node), 0)
