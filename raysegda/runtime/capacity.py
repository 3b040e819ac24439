"""How trials share the nodes of a cluster."""

from dataclasses import dataclass

from raysegda.config.schema import TrainSettings
from raysegda.errors import InputError

MAX_THREADS_PER_GPU = 4
# Two small trials use a CPU better than one, as each works while the other starts up.
CPU_TRIALS, CPU_TRIAL_BYTES = 2, 6 * 2**30

Resources = dict[str, float]


@dataclass(frozen=True)
class Slots:
    """How the cluster is divided."""

    trials: int  # that run at once
    workers: int  # per trial
    threads: int  # per worker
    gpus: float  # per worker
    cpus: float  # per worker


def divide(nodes: list[Resources], train: TrainSettings, wanted: int, limit: int | None) -> Slots:
    """Share `nodes` among up to `wanted` trials, `limit` at once if that is set."""
    gpus = 0 if train.device == "cpu" else int(sum(node.get("GPU", 0) for node in nodes))
    on_gpus = bool(gpus) or train.device == "gpu"
    nodes = [node for node in nodes if node.get("CPU") and (node.get("GPU") or not on_gpus)]
    cpus = int(sum(node["CPU"] for node in nodes))
    capacity, unit = (gpus, "GPUs") if on_gpus else (2 * cpus, f"places on {cpus} CPUs")
    if train.workers > capacity or not nodes:
        raise InputError(
            f"train.workers is {train.workers}, but the cluster can supply only {capacity} {unit}. "
            f"Add nodes, {'set train.device=cpu, ' * on_gpus}or use fewer workers; "
            f"train.groups={train.workers} keeps the batch."
        )
    # Workers of one run cannot share a GPU, but runs of one worker can.
    sharing = -(-min(limit, wanted) // gpus) if gpus and limit and train.workers == 1 else 1
    if gpus or limit:
        at_once = min(capacity * sharing // train.workers, limit or capacity)
    else:
        by_memory = sum(node.get("memory", CPU_TRIAL_BYTES) for node in nodes) // CPU_TRIAL_BYTES
        at_once = min(CPU_TRIALS * len(nodes), int(min(cpus, by_memory)) // train.workers)
    trials = max(1, min(wanted, at_once))
    if gpus:
        share = min(MAX_THREADS_PER_GPU, *(node["CPU"] / node["GPU"] / sharing for node in nodes))
    else:
        share = min(node["CPU"] for node in nodes) / -(-trials * train.workers // len(nodes))
    # Ray counts in ten-thousandths. A tenth of the CPUs is left for Tune's trials.
    gpu_share = 10_000 // sharing / 10_000 if gpus else 0
    return Slots(trials, train.workers, max(1, int(share)), gpu_share, round(0.9 * share, 3))
